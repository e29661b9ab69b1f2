#include "conformance/fixture.h"
#include "ferrule/attention.h"

namespace ferrule::conformance {
namespace {

using enum DType;

constexpr int64_t kTokens = 10;

/// With `axis_count` 0, the positions have no first axis.
void check(Fixture& fixture, DType dtype, int64_t frequencies, int64_t axis_count, int64_t largest, Layout layout) {
  fixture.trying(dtype, " ", name_of(layout), ", ", frequencies, " frequencies, ", axis_count, " axes, to ", largest);
  const DType frequency_dtype = fixture.below(4) == 0 ? kBFloat16 : kFloat32;
  const float scale = fixture.pick(std::array{1.0F, 1.25F});
  Values positions(std::max<int64_t>(axis_count, 1) * kTokens);
  for (double& position : positions) position = static_cast<double>(fixture.below(largest));
  positions[0] = 0;
  positions[1] = -positions[1];
  Values inv_freq;
  Values axes;
  for (int64_t i = 0; i < frequencies; ++i) {
    inv_freq.push_back(
        rounded(std::pow(1e4, -static_cast<double>(i) / static_cast<double>(frequencies)), frequency_dtype));
    axes.push_back(axis_count == 0 ? 0 : static_cast<double>(fixture.below(axis_count)));
  }
  const std::array in{
      fixture.input(index_type(fixture), axis_count == 0 ? Dims{2, 5} : Dims{axis_count, 2, 5}, positions, layout),
      fixture.input(frequency_dtype, {frequencies}, inv_freq, layout),
      fixture.input(index_type(fixture), {frequencies}, axes, layout)};
  const std::array out{fixture.output(dtype, {2, 5, 2 * frequencies}, layout),
                       fixture.output(dtype, {2, 5, 2 * frequencies}, layout)};
  const CosSinOptions options{axis_count == 0 ? std::nullopt : std::optional(in[2].view()), scale};
  fixture.run([&](const Context& context) { return rope_cos_sin(context, out[0], out[1], in[0], in[1], options); });

  std::array<Values, 2> expected;
  for (int64_t i = 0; i < kTokens * 2 * frequencies; ++i) {
    const double position = positions[static_cast<int64_t>(axes[i % frequencies]) * kTokens + i / (2 * frequencies)];
    const double angle = rounded(rounded(position, kFloat32) * inv_freq[i % frequencies], kFloat32);
    expected[0].push_back(std::cos(angle) * scale);
    expected[1].push_back(std::sin(angle) * scale);
  }
  for (int k = 0; k < 2; ++k)
    expect_within(out[k].values(), expected[k], [&](size_t i) { return ulp(expected[k][i], dtype) + 3e-7 * scale; });
}

const Case kSizes("rope_cos_sin: every size and layout, with and without axes", [](Fixture& fixture) {
  for (const int64_t frequencies : {1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 64, 257}) {
    for (const Layout layout : kLayouts)
      check(fixture, fixture.pick(kFloatTypes), frequencies, fixture.below(4), 4096, layout);
  }
});

const Case kFar("rope_cos_sin: positions up to 2^28 lose no accuracy", [](Fixture& fixture) {
  for (const int64_t largest : {1 << 17, 1 << 20, 1 << 24, 1 << 28})
    check(fixture, kFloat32, 64, 3, largest, Layout::kDense);
});

const Case kRefusals("rope_cos_sin: empty tensors, bad shapes and bad axes", [](Fixture& fixture) {
  const Tensor inv_freq = fixture.input(kFloat32, {2}, {1, 0.5});
  const auto attempt = [&](const Tensor& out, const Dims& shape, const CosSinOptions& options) {
    const Tensor positions = fixture.input(kInt64, shape, Values(count_of(shape), 0));
    const Tensor sin = fixture.output(kFloat32, out.view().shape());
    return fixture.attempt(
        [&](const Context& context) { return rope_cos_sin(context, out, sin, positions, inv_freq, options); });
  };
  expect_ok(attempt(fixture.output(kFloat32, {1, 0, 4}), {1, 0}, {}));
  const Tensor out = fixture.output(kFloat32, {1, 1, 4});
  expect_error(attempt(out, {3, 1, 1}, {}), StatusCode::kInvalidArgument, "positions must have 2 dimensions");
  for (const double bad : {-1, 3}) {
    const Tensor axes = fixture.input(kInt32, {2}, {2, bad});
    const Status status = attempt(out, {3, 1, 1}, {axes.view()});
    if (fixture.on_host()) {
      expect_error(status, StatusCode::kFailed, "axes must be in [0, 3), got ");
      expect(out.untouched(), "a refused call wrote its output");
    } else {
      expect_ok(status);
      expect_equal(out.values(), {1, NAN, 1, NAN});
    }
  }
});

}  // namespace
}  // namespace ferrule::conformance
