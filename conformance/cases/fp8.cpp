#include "ferrule/fp8.h"

#include "conformance/cases/norms.h"

namespace ferrule::conformance {
namespace {

using enum DType;
using Bits = std::vector<uint64_t>;

constexpr float kLeastScale = 1.0F / (448 * 512);

/// The sizes of codes 0 to 126.
const Values& code_values() {
  static const Values values = [] {
    Values sizes;
    for (int code = 0; code < 127; ++code)
      sizes.push_back(code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10));
    return sizes;
  }();
  return values;
}

uint64_t nearest_code(float value) {
  if (std::isnan(value)) return 0x7f;
  const Values& sizes = code_values();
  const double size = std::min(std::abs(double{value}), 448.0);
  uint64_t code = std::lower_bound(sizes.begin(), sizes.end(), size) - sizes.begin();
  const double middle = code == 0 ? 0 : (sizes[code - 1] + sizes[code]) / 2;
  if (size < middle || (size == middle && code % 2 == 1)) --code;
  return code | (std::signbit(value) ? 0x80 : 0);
}

Values expected_scales(const Values& x, size_t count, float bound) {
  Values scales(count, 0);
  for (size_t i = 0; i < x.size(); ++i) {
    double& largest = scales[i / (x.size() / count)];
    if (std::isfinite(x[i])) largest = std::max(largest, std::abs(x[i]));
  }
  for (double& scale : scales) scale = std::max(std::min(static_cast<float>(scale), bound) / 448, kLeastScale);
  return scales;
}

void expect_codes(const Tensor& q, const Values& x, const Values& scales) {
  const Bits codes = q.bits();
  for (size_t i = 0; i < x.size(); ++i) {
    const auto scale = static_cast<float>(scales[i / (x.size() / scales.size())]);
    const uint64_t expected = nearest_code(static_cast<float>(x[i]) / scale);
    expect(codes[i] == expected, "code ", i, " of ", x[i], " / ", scale, " is ", codes[i], ", expected ", expected);
  }
}

/// One way to scale, and the tensors that it fills.
struct Target {
  Fp8Options options;
  float bound;
  Tensor q;
  Tensor scale;
  Tensor stored_bound;

  /// With `given`, the scales are random and are the op's to read.
  Target(Fixture& fixture, const Dims& shape, ScalePer per, int64_t group_size, bool given = false,
         Layout layout = Layout::kDense)
      : options{given ? ScalePer::kGiven : per, group_size},
        bound(fixture.pick(std::array{INFINITY, INFINITY, 1.5F})),
        q(fixture.output(kFloat8E4M3, shape, layout)),
        scale(fixture.output(kFloat32, scale_shape(shape, per, group_size), layout)),
        stored_bound(fixture.input(fixture.pick(kFloatTypes), {1}, {bound})) {
    fixture.trying(shape, " ", name_of(layout), ", per ", static_cast<int>(per), ", groups of ", group_size,
                   given ? ", given" : "", ", bound ", bound);
    options.scale_ub = bound;
    if (fixture.below(2) == 0) options.scale_ub = stored_bound.view();
    if (!given) return;
    Values scales = fixture.normal(scale.view().element_count(), kFloat32, 0.02);
    for (double& value : scales) value = std::abs(value);
    scale.set(scales);
  }

  static Dims scale_shape(Dims shape, ScalePer per, int64_t group_size) {
    shape[-1] = per == ScalePer::kGroup ? shape[-1] / group_size : 1;
    return per == ScalePer::kTensor ? Dims{1} : shape;
  }

  void expect_encodes(const Values& x) const {
    const Values scales = scale.values();
    if (options.per != ScalePer::kGiven) expect_equal(scales, expected_scales(x, scales.size(), bound));
    expect_codes(q, x, scales);
  }
};

constexpr std::array kPers = {ScalePer::kTensor, ScalePer::kToken, ScalePer::kGroup};

void quantize_into(Fixture& fixture, const Target& to, const TensorView& x) {
  fixture.run([&](const Context& context) { return quantize_fp8(context, to.q, to.scale, x, to.options); });
}

/// Calls `check(dtype, target)` over widths, group sizes, kinds of scale and layouts.
template <class Check>
void for_each_target(Fixture& fixture, const Check& check) {
  for (const int64_t width : kWidths) {
    for (const ScalePer per : {ScalePer::kTensor, ScalePer::kToken}) {
      check(fixture.pick(kFloatTypes), Target(fixture, {width < 1024 ? 37 : 2, width}, per, 1, fixture.below(3) == 0),
            Layout::kDense);
    }
  }
  const std::pair<int64_t, int64_t> groups[] = {{128, 128}, {256, 128}, {1536, 128}, {5120, 128},
                                                {64, 8},    {192, 64},  {1024, 256}, {2048, 512},
                                                {288, 96},  {30, 3},    {9, 1},      {16896, 128}};
  for (const auto& [width, group_size] : groups) {
    for (const DType dtype : kFloatTypes) {
      check(dtype, Target(fixture, {width < 1024 ? 19 : 2, width}, ScalePer::kGroup, group_size, fixture.below(3) == 0),
            Layout::kDense);
    }
  }
  for (const Layout layout : kLayouts) {
    for (const ScalePer per : kPers) {
      for (const bool given : {false, true})
        check(fixture.pick(kFloatTypes), Target(fixture, {2, 3, 128}, per, 32, given, layout), layout);
    }
  }
  for (const Dims& shape : {Dims{0, 128}, Dims{3, 0}}) {
    for (const ScalePer per : kPers) check(kBFloat16, Target(fixture, shape, per, 128), Layout::kDense);
  }
}

const Case kQuantize("quantize_fp8: widths, groups, scales and strides", [](Fixture& fixture) {
  for_each_target(fixture, [&](DType dtype, const Target& to, Layout layout) {
    const Dims& shape = to.q.view().shape();
    Values x = fixture.normal(count_of(shape), dtype, 2);
    for (const double odd : {INFINITY, -INFINITY, NAN, -0.0F}) {
      if (!x.empty() && fixture.below(2) == 0) x[fixture.below(count_of(shape))] = odd;
    }
    quantize_into(fixture, to, fixture.input(dtype, shape, x, layout));
    to.expect_encodes(x);
  });
});

const Case kTies("quantize_fp8: a true division, at and beside every tie", [](Fixture& fixture) {
  Values scales{1, 0.1F, 3, 1e-30F, 1e30F, 1e-42F, -0.7F, 0, INFINITY, NAN, 0x1.fffffep0};
  for (const double value : fixture.normal(245, kFloat32)) scales.push_back(static_cast<float>(std::exp(8 * value)));
  Values x;
  for (const double scale : scales) {
    for (size_t code = 0; code < 128; ++code) {
      const double tie =
          code < 126 ? (code_values()[code] + code_values()[code + 1]) / 2 : 464.0 * static_cast<double>(code - 125);
      const auto near = static_cast<float>(tie * (std::isnormal(scale) ? scale : 1));
      for (const float value : {near, -near, std::nextafter(near, 0.0F), std::nextafter(near, INFINITY)})
        x.push_back(value);
    }
  }
  for (const Layout layout : {Layout::kDense, Layout::kMisaligned}) {
    const Target to(fixture, {256, 512}, ScalePer::kToken, 1, true, layout);
    to.scale.set(scales);
    quantize_into(fixture, to, fixture.input(kFloat32, {256, 512}, x, layout));
    to.expect_encodes(x);
  }
});

const Case kNorm("rms_norm_fp8: the bits of the unfused pair", [](Fixture& fixture) {
  for_each_target(fixture, [&](DType dtype, const Target& to, Layout layout) {
    const Dims& shape = to.q.view().shape();
    const DType weight_dtype = fixture.pick(kFloatTypes);
    const Tensor x = fixture.input(dtype, shape, fixture.normal(count_of(shape), dtype), layout);
    const Tensor gate = fixture.input(dtype, shape, fixture.normal(count_of(shape), dtype));
    const Tensor weight = fixture.input(weight_dtype, {shape[-1]}, fixture.normal(shape[-1], weight_dtype));
    const NormOptions options{1e-5F, 1};
    fixture.run([&](const Context& context) {
      return rms_norm_fp8(context, to.q, to.scale, x, {}, weight, options, to.options);
    });
    to.expect_encodes(norm_of(fixture, x, weight, options).values());
    fixture.run(
        [&](const Context& context) { return rms_norm_fp8(context, to.q, to.scale, x, gate, weight, {}, to.options); });
    to.expect_encodes(gated_norm_of(fixture, x, gate, weight).values());
  });
});

const Case kAdd("add_rms_norm_fp8_: the bits of the unfused pair", [](Fixture& fixture) {
  for_each_target(fixture, [&](DType dtype, const Target& to, Layout layout) {
    const Dims& shape = to.q.view().shape();
    const Values x = fixture.normal(count_of(shape), dtype);
    Values sum = fixture.normal(count_of(shape), dtype, 4);
    const Tensor x_tensor = fixture.input(dtype, shape, x);
    const Tensor residual = fixture.input(dtype, shape, sum, layout);
    const Tensor weight = fixture.input(dtype, {shape[-1]}, fixture.normal(shape[-1], dtype));
    fixture.run([&](const Context& context) {
      return add_rms_norm_fp8_(context, to.q, to.scale, x_tensor, residual, weight, {}, to.options);
    });
    for (size_t i = 0; i < x.size(); ++i) sum[i] = rounded(x[i] + sum[i], dtype);
    expect_equal(residual.values(), sum);
    expect_equal(x_tensor.values(), x);
    to.expect_encodes(norm_of(fixture, residual, weight).values());
  });
});

const Case kConcat("concat_quantize_fp8: widths, scales and strides", [](Fixture& fixture) {
  const std::pair<int64_t, int64_t> widths[] = {{512, 64}, {256, 32}, {13, 3}, {0, 16}, {16, 0}, {4, 28}};
  for (const auto& [head, tail] : widths) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      const Target to(fixture, {3, 5, head + tail}, fixture.pick(kPers), 16, true, layout);
      const Values joined = fixture.normal(15 * (head + tail), dtype);
      Values parts[2];
      for (size_t i = 0; i < joined.size(); ++i)
        parts[static_cast<int64_t>(i) % (head + tail) < head ? 0 : 1].push_back(joined[i]);
      const Tensor q_nope = fixture.input(dtype, {3, 5, head}, parts[0], layout);
      const Tensor q_rope = fixture.input(dtype, {3, 5, tail}, parts[1], fixture.pick(kLayouts));
      fixture.run([&](const Context& context) { return concat_quantize_fp8(context, to.q, q_nope, q_rope, to.scale); });
      to.expect_encodes(joined);
    }
  }
});

const Case kSlice("rms_norm_fp8: a slice of a fused projection", [](Fixture& fixture) {
  Values projection(int64_t{6} * 2112, NAN);
  for (size_t i = 0; i < projection.size(); ++i) projection[i] = i % 2112 < 1536 ? 2 : NAN;
  const Tensor whole = fixture.input(kBFloat16, {2, 3, 2112}, projection);
  const TensorView x(whole.view().data(), kBFloat16, {2, 3, 1536}, whole.view().strides(), fixture.device());
  const Target to(fixture, x.shape(), ScalePer::kGroup, 128);
  fixture.run(
      [&](const Context& context) { return rms_norm_fp8(context, to.q, to.scale, x, {}, {}, {}, {ScalePer::kGroup}); });
  expect_fast_path(fixture);
  expect(to.q.bits() == Bits(int64_t{6} * 1536, 0x7e), "the codes are not all 448");
  expect_equal(to.scale.values(), Values(72, 1.0F / 448));
});

const Case kZeros("quantize_fp8: a row of zeros", [](Fixture& fixture) {
  const Target to(fixture, {2, 2}, ScalePer::kToken, 1);
  const Tensor x = fixture.input(kFloat16, {2, 2}, {0, 0, 1, 1});
  fixture.run([&](const Context& context) { return quantize_fp8(context, to.q, to.scale, x, {ScalePer::kToken}); });
  expect(to.q.bits() == Bits{0, 0, 0x7e, 0x7e}, "the codes are not 0 and 448");
  expect_equal(to.scale.values(), {kLeastScale, 1.0F / 448});
});

const Case kRefusals("quantize_fp8: bad arguments write nothing", [](Fixture& fixture) {
  const Tensor x = fixture.input(kFloat32, {2, 8}, Values(16, 1));
  const Tensor q = fixture.output(kFloat8E4M3, {2, 8});
  const Tensor scale = fixture.output(kFloat32, {2, 1});
  const Context context = fixture.context();
  const auto refuses = [&](const Status& status, std::string_view message) {
    expect_error(status, StatusCode::kInvalidArgument, message);
    expect(q.untouched() && scale.untouched(), "an output was written");
  };
  refuses(quantize_fp8(context, q, scale, x, {ScalePer::kTensor}),
          "quantize_fp8: out[1] must have shape [1], got [2, 1]");
  refuses(quantize_fp8(context, q, scale, x, {ScalePer::kGroup}), "group_size must be a positive divisor");
  refuses(quantize_fp8(context, x, scale, x, {}), "out[0] must be float8_e4m3fn, got float32");
  refuses(quantize_fp8(context, q, scale, x, {.scale_ub = NAN}), "scale_ub must be at least 0");
  refuses(quantize_fp8(context, q, scale, x, {.scale_ub = x.view()}), "scale_ub must have one element");
  refuses(quantize_fp8(context, q, fixture.output(kFloat32, {2, 3}), x, {ScalePer::kGiven}),
          "scale must have shape [1], or");
  refuses(quantize_fp8(context, q, fixture.output(kFloat32, {2}), x, {ScalePer::kGiven}),
          "scale must have shape [1], or");
  refuses(quantize_fp8(context, q, fixture.output(kFloat16, {1}), x, {ScalePer::kGiven}), "scale must be float32");
  refuses(add_rms_norm_fp8_(context, q, scale, x, fixture.output(kFloat16, {2, 8}), {}), "residual must be float32");
  refuses(concat_quantize_fp8(context, q, x, fixture.output(kFloat32, {3, 0}), scale), "q_rope must have shape [2, 0]");
});

}  // namespace
}  // namespace ferrule::conformance
