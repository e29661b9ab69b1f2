// What is true of calls as such.
#include "conformance/cases/weights.h"
#include "ferrule/norm.h"
#include "ferrule/probe.h"

namespace ferrule::conformance {
namespace {

using enum DType;

const Case kReplay("recording: a replay reads the tensors anew", [](Fixture& fixture) {
  const Placed weight = place(fixture, random_blocks(fixture, *info_of(QuantType::kQ4_K), 20, 256));
  const Tensor x = fixture.output(kFloat32, {2, 256}, Layout::kTransposed);
  const Tensor normed = fixture.output(kFloat32, {2, 256});
  const Tensor out = fixture.output(kFloat32, {2, 20});
  const auto layer = [&](const Context& context) {
    const Status status = rms_norm(context, normed, x, std::nullopt);
    return status ? quantized_matmul(context, out, normed, weight.weight) : status;
  };

  Recording recording;
  fixture.run([&](Context context) {
    context.recording = &recording;
    return layer(context);
  });
  expect(out.untouched(), "recording ran the calls");
  for (int step = 0; step < 2; ++step) {
    x.set(fixture.normal(512, kFloat32));
    expect_ok(recording.replay(fixture.context()));
    const auto replayed = out.bits();
    fixture.run(layer);
    expect(replayed == out.bits(), "the replay differs from the calls");
  }
});

// Each product reads what the one before it wrote, with no wait between them.
const Case kChain("recording: dependent calls stay in order", [](Fixture& fixture) {
  constexpr int64_t kWidth = 256;
  Values shift(kWidth * kWidth, 0);
  for (int64_t row = 0; row < kWidth; ++row) shift[row * kWidth + (row + 1) % kWidth] = 127;
  const Placed weight = place(fixture, quantized(*info_of(QuantType::kQ8_0), kWidth, kWidth, shift));
  Values x(kWidth, 0);
  x[40] = 1;
  const Tensor first = fixture.input(kFloat32, {kWidth}, x);
  const Tensor second = fixture.output(kFloat32, {kWidth});
  Recording recording;
  fixture.run([&](Context context) {
    context.recording = &recording;
    const Status status = quantized_matmul(context, second, first, weight.weight);
    return status ? rms_norm(context, first, second, std::nullopt) : status;
  });
  for (int step = 0; step < 40; ++step) expect_ok(recording.replay(fixture.context()));
  Values expected(kWidth, 0);
  expected[0] = 16;
  expect_within(first.values(), expected, [](size_t /*i*/) { return 1e-3; });
});

const Case kProbe("read_probe: every word is read", [](Fixture& fixture) {
  for (const int64_t size : {16, 4080, 300016}) {
    fixture.trying(size, " bytes");
    Values bytes(size);
    uint32_t expected = 0;
    for (int64_t i = 0; i < size; ++i) {
      bytes[i] = static_cast<double>(fixture.below(256));
      expected ^= static_cast<uint32_t>(bytes[i]) << (8 * (i % 4));
    }
    const Tensor input = fixture.input(kUInt8, {size}, bytes);
    const Tensor checksum = fixture.input(kInt32, {1}, {0});
    fixture.run([&](const Context& context) { return read_probe(context, checksum, input); });
    expect(checksum.bits()[0] == expected, "the checksum differs");
  }
});

}  // namespace
}  // namespace ferrule::conformance
