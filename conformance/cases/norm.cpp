#include <cstring>

#include "conformance/cases/norms.h"

namespace ferrule::conformance {
namespace {

using enum DType;

Values expected_norm(const Values& x, int64_t width, const Values* weight, const NormOptions& options) {
  Values y = normalised(x, width, options.eps);
  for (size_t i = 0; weight != nullptr && i < y.size(); ++i) y[i] *= options.weight_offset + (*weight)[i % width];
  return y;
}

void check_norm(Fixture& fixture, DType dtype, DType weight_dtype, const Dims& shape, Layout layout,
                Layout out_layout) {
  fixture.trying(dtype, " ", shape, " ", name_of(layout), " to ", name_of(out_layout), ", ", weight_dtype, " weight");
  const NormOptions options{fixture.pick(std::array{1e-6F, 0.5F}), fixture.pick(std::array{0.0F, 1.0F})};
  const Values x = fixture.normal(count_of(shape), dtype, 3);
  const Values weight = fixture.normal(shape[-1], weight_dtype);
  const Tensor x_tensor = fixture.input(dtype, shape, x, layout);
  const Tensor weight_tensor = fixture.input(weight_dtype, {shape[-1]}, weight, layout);
  expect_norm(norm_of(fixture, x_tensor, weight_tensor, options, out_layout),
              expected_norm(x, shape[-1], &weight, options));
  expect_norm(norm_of(fixture, x_tensor, std::nullopt, options, out_layout),
              expected_norm(x, shape[-1], nullptr, options));
  expect_equal(x_tensor.values(), x);
}

const Case kEveryWidth("rms_norm: widths and dtypes", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : kWidths) {
      const Dims shape{width < 1024 ? 37 : 3, width};
      check_norm(fixture, dtype, dtype, shape, Layout::kDense, Layout::kDense);
      check_norm(fixture, dtype, fixture.pick(kFloatTypes), shape, Layout::kDenseFirst, Layout::kDenseFirst);
    }
  }
});

const Case kEveryLayout("rms_norm: strides and ranks", [](Fixture& fixture) {
  const Dims shapes[] = {{40}, {5, 64}, {2, 3, 100}, {2, 3, 2, 2, 16}, {2, 2, 1, 2, 3, 2, 2, 8}};
  for (const Dims& shape : shapes) {
    for (const Layout layout : kLayouts) {
      for (const Layout out_layout : kLayouts) {
        check_norm(fixture, fixture.pick(kFloatTypes), fixture.pick(kFloatTypes), shape, layout, out_layout);
      }
    }
  }
});

const Case kNoCopy("rms_norm: outer strides need no copy", [](Fixture& fixture) {
  check_norm(fixture, kBFloat16, kBFloat16, {2, 3, 4, 5, 128}, Layout::kSliced, Layout::kSliced);
  expect_fast_path(fixture);
});

const Case kRowBits("rms_norm: a row's bits depend on nothing else", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : {128, 769, 4096}) {
      fixture.trying(dtype, " width ", width);
      const Values x = fixture.normal(67 * width, dtype);
      const Tensor weight = fixture.input(dtype, {width}, fixture.normal(width, dtype));
      const auto all = norm_of(fixture, fixture.input(dtype, {67, width}, x), weight).bits();
      const Tensor last = fixture.input(dtype, {width}, {x.end() - width, x.end()}, Layout::kMisaligned);
      expect(norm_of(fixture, last, weight).bits() == std::vector(all.end() - width, all.end()), "the bits differ");
    }
  }
});

const Case kInPlace("rms_norm: out may be x", [](Fixture& fixture) {
  for (const Layout layout : kLayouts) {
    fixture.trying(name_of(layout));
    const Values x = fixture.normal(int64_t{6} * 200, kBFloat16);
    const Tensor tensor = fixture.input(kBFloat16, {6, 200}, x, layout);
    fixture.run([&](const Context& context) { return rms_norm(context, tensor, tensor, std::nullopt); });
    expect_norm(tensor, expected_norm(x, 200, nullptr, {}));
  }
});

const Case kKnownValues("rms_norm: known values", [](Fixture& fixture) {
  fixture.trying("an inner stride");
  const Values columns =
      norm_of(fixture, fixture.input(kFloat32, {2, 2}, {3, 4, 1, 1}, Layout::kTransposed), {}).values();
  expect_within(columns, {0.8485, 1.1314, 1, 1}, [](size_t /*i*/) { return 1e-4; });

  fixture.trying("squares past the range of fp16");
  expect_equal(norm_of(fixture, fixture.input(kFloat16, {1, 64}, Values(64, 300)), {}).values(), Values(64, 1));

  fixture.trying("dense but misaligned");
  const Tensor threes = fixture.input(kBFloat16, {4, 128}, Values(512, 3), Layout::kMisaligned);
  const Tensor halves = fixture.input(kBFloat16, {128}, Values(128, 0.5), Layout::kMisaligned);
  expect_equal(norm_of(fixture, threes, halves).values(), Values(512, 0.5));

  fixture.trying("an fp32 Gemma weight");
  const Tensor twos = fixture.input(kBFloat16, {1, 64}, Values(64, 2));
  const Tensor tenths = fixture.input(kFloat32, {64}, Values(64, 0.1));
  expect_equal(norm_of(fixture, twos, tenths, {.weight_offset = 1}).values(), Values(64, 1.1015625));

  fixture.trying("a row of zeros, and a row with a NaN");
  expect_equal(norm_of(fixture, fixture.input(kBFloat16, {3, 2}, {0, 0, NAN, 1, 2, -2}), {}).values(),
               {0, 0, NAN, NAN, 1, -1});
});

const Case kLongRow("rms_norm: a row of a million equal values", [](Fixture& fixture) {
  const Values x = rounded(Values(1 << 20, 0.7), kFloat32);
  expect_norm(norm_of(fixture, fixture.input(kFloat32, {1 << 20}, x), {}), expected_norm(x, 1 << 20, nullptr, {}));
});

const Case kFarRows("rms_norm: offsets past 32 bits", [](Fixture& fixture) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 128;
  const Memory memory(fixture.device(), 2 * (kStride + 128));
  for (const int row : {0, 1}) {
    Bytes twos(256, 0);
    for (int i = 1; i < 256; i += 2) twos[i] = row == 0 ? 0x40 : 0xc0;
    memory.write(2 * kStride * row, twos);
  }
  Values expected(128, 1);
  expected.resize(256, -1);
  expect_equal(norm_of(fixture, {memory.address(), kBFloat16, {2, 128}, {kStride, 1}, fixture.device()}, {}).values(),
               expected);
});

const Case kManyRows("rms_norm: more than 65535 work-groups", [](Fixture& fixture) {
  const Tensor row = fixture.input(kBFloat16, {8}, Values(8, -2));
  constexpr int64_t kRows = 70000 * 256;
  const Memory out(fixture.device(), kRows * 2);
  const TensorView x(row.view().data(), kBFloat16, {kRows, 1}, {0, 1}, fixture.device());
  const auto y = TensorView::contiguous(out.address(), kBFloat16, {kRows, 1}, fixture.device());
  fixture.run([&](const Context& context) { return rms_norm(context, y, x, std::nullopt); });
  expect(out.read(2 * kRows - 2, 2) == Bytes{0x80, 0xbf}, "the last row is not -1");
});

void check_add(Fixture& fixture, DType dtype, const Dims& shape, Layout layout) {
  fixture.trying(dtype, " ", shape, " ", name_of(layout));
  const NormOptions options{.weight_offset = 1};
  const Values x = fixture.normal(count_of(shape), dtype);
  const Values residual = fixture.normal(count_of(shape), dtype, 4);
  Values sum(x.size());
  for (size_t i = 0; i < x.size(); ++i) sum[i] = rounded(x[i] + residual[i], dtype);

  const Tensor weight = fixture.input(dtype, {shape[-1]}, fixture.normal(shape[-1], dtype));
  const Tensor x_tensor = fixture.input(dtype, shape, x, layout);
  const Tensor residual_tensor = fixture.input(dtype, shape, residual);
  const Tensor out = fixture.output(dtype, shape);
  const Tensor total = fixture.output(dtype, shape, layout);
  fixture.run([&](const Context& context) {
    return add_rms_norm(context, out, total, x_tensor, residual_tensor, weight, options);
  });
  expect_equal(total.values(), sum);
  expect(out.bits() == norm_of(fixture, total, weight, options).bits(), "y lacks the bits of rms_norm(total)");
  expect_equal(x_tensor.values(), x);
  expect_equal(residual_tensor.values(), residual);

  fixture.run(
      [&](const Context& context) { return add_rms_norm_(context, x_tensor, residual_tensor, weight, options); });
  expect(x_tensor.bits() == out.bits() && residual_tensor.bits() == total.bits(), "the in-place form differs");
}

const Case kAdd("add_rms_norm: widths, strides, and in place", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : kWidths) check_add(fixture, dtype, {width < 1024 ? 19 : 2, width}, Layout::kDense);
    for (const Layout layout : kLayouts) check_add(fixture, dtype, {2, 3, 320}, layout);
  }
});

const Case kLarge("add_rms_norm: results larger than a cache", [](Fixture& fixture) {
  for (const DType dtype : {kBFloat16, kFloat32}) {
    constexpr int64_t kWidth = 256;
    const int64_t row_bytes = kWidth * size_of(dtype);
    const int64_t repeats = (int64_t{17} << 20) / (3 * row_bytes);
    const Tensor rows = fixture.input(dtype, {3, kWidth}, fixture.normal(3 * kWidth, dtype));
    const TensorView x(rows.view().data(), dtype, {repeats, 3, kWidth}, {0, kWidth, 1}, fixture.device());
    const Memory results[] = {{fixture.device(), static_cast<size_t>(3 * repeats * row_bytes)},
                              {fixture.device(), static_cast<size_t>(3 * repeats * row_bytes)}};
    const auto view = [&](int i) {
      return TensorView::contiguous(results[i].address(), dtype, x.shape(), fixture.device());
    };
    fixture.run([&](const Context& context) { return add_rms_norm(context, view(0), view(1), x, x, {}); });

    const Tensor small[] = {fixture.output(dtype, {3, kWidth}), fixture.output(dtype, {3, kWidth})};
    fixture.run([&](const Context& context) { return add_rms_norm(context, small[0], small[1], rows, rows, {}); });
    for (const int i : {0, 1}) {
      const Bytes got = results[i].read(0, results[i].size());
      const std::vector<uint64_t> expected = small[i].bits();
      for (size_t at = 0; at < got.size(); at += size_of(dtype)) {
        const uint64_t bits = expected[at / size_of(dtype) % expected.size()];
        expect(memcmp(&got[at], &bits, size_of(dtype)) == 0, "byte ", at, " of result ", i,
               " differs from a small call's");
      }
    }
  }
});

const Case kNanBits("rms_norm: a weight's NaN stays NaN, whatever its bits", [](Fixture& fixture) {
  const Memory weight(fixture.device(), 4 * 64);
  for (const uint8_t top : {0x7f, 0xff}) {
    Bytes bytes(4 * 64, 0xff);
    for (size_t i = 3; i < bytes.size(); i += 4) bytes[i] = top;
    weight.write(0, bytes);
    const Tensor ones = fixture.input(kBFloat16, {64}, Values(64, 1));
    expect_equal(
        norm_of(fixture, ones, TensorView::contiguous(weight.address(), kFloat32, {64}, fixture.device())).values(),
        Values(64, NAN));
  }
});

const Case kEmpty("rms_norm: empty tensors", [](Fixture& fixture) {
  for (const Dims& shape : {Dims{0, 128}, Dims{3, 0}, Dims{2, 0, 8}}) {
    check_norm(fixture, kBFloat16, kFloat32, shape, Layout::kDense, Layout::kDense);
    check_add(fixture, kFloat32, shape, Layout::kDense);
  }
});

const Case kRefusals("rms_norm: bad arguments write nothing", [](Fixture& fixture) {
  const Tensor x = fixture.input(kFloat32, {2, 8}, Values(16, 1));
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const auto refuses = [&](const Status& status, std::string_view message) {
    expect_error(status, StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "out was written");
  };
  const Context context = fixture.context();
  refuses(rms_norm(context, out, x, fixture.output(kFloat32, {7})), "rms_norm: weight must have shape [8], got [7]");
  refuses(rms_norm(context, out, fixture.output(kInt32, {2, 8}), {}),
          "x must be float32, float16 or bfloat16, got int32");
  refuses(rms_norm(context, out, fixture.output(kFloat16, {2, 8}), {}), "out must be float16, got float32");
  refuses(rms_norm(context, out, fixture.output(kFloat32, {}), {}), "x must have at least 1 dimension");
  refuses(rms_norm(context, out, x, {}, {.eps = -1}), "eps must be finite and at least 0");
  refuses(rms_norm(context, {out.view().data(), kFloat32, {2, 8}, {0, 1}, fixture.device()}, x, {}),
          "not overlap itself");
  refuses(add_rms_norm_(context, out, fixture.output(kFloat32, {8}), {}), "residual must have shape [2, 8], got [8]");
  refuses(rms_norm(context, out, fixture.output(kFloat32, {2, 8}, Layout::kTransposed), {}), "workspace must have");
});

}  // namespace
}  // namespace ferrule::conformance
