#include <numeric>

#include "conformance/cases/norms.h"

namespace ferrule::conformance {
namespace {

using enum DType;

Values standardised(Values x, int64_t width, double eps) {
  for (auto row = x.begin(); row != x.end(); row += width) {
    const double mean = std::accumulate(row, row + width, 0.0) / static_cast<double>(width);
    for (int64_t i = 0; i < width; ++i) row[i] -= mean;
  }
  return normalised(x, width, eps);
}

/// The weight, the bias and `out` being x are drawn at random.
void check(Fixture& fixture, DType dtype, const Dims& shape, const Values& x, Layout layout = Layout::kDense) {
  const int64_t width = shape[-1];
  const DType weight_dtype = fixture.pick(kFloatTypes);
  const DType bias_dtype = fixture.pick(kFloatTypes);
  const bool has_weight = fixture.below(4) != 0;
  const bool has_bias = fixture.below(4) != 0;
  const LayerNormOptions options{fixture.pick(std::array{1e-5F, 0.5F}), fixture.pick(std::array{0.0F, 1.0F})};
  fixture.trying(dtype, " ", shape, " ", name_of(layout), ", ", weight_dtype, " weight, ", bias_dtype, " bias");
  const Values weights = fixture.normal(width, weight_dtype);
  const Values biases = fixture.normal(width, bias_dtype);
  const Tensor in = fixture.input(dtype, shape, x, layout);
  const Tensor weight = fixture.input(weight_dtype, {width}, weights, layout);
  const Tensor bias = fixture.input(bias_dtype, {width}, biases, layout);
  const Tensor fresh = fixture.output(dtype, shape, layout);
  const Tensor& out = fixture.below(3) == 0 ? in : fresh;
  fixture.run([&](const Context& context) {
    return layer_norm(context, out, in, has_weight ? std::optional(weight.view()) : std::nullopt,
                      has_bias ? std::optional(bias.view()) : std::nullopt, options);
  });
  Values expected = standardised(x, width, options.eps);
  Values slack;
  for (size_t i = 0; i < x.size(); ++i) {
    const double gain = has_weight ? options.weight_offset + weights[i % width] : 1;
    slack.push_back(1e-5 * std::abs(gain) * (1 + std::abs(expected[i])));
    expected[i] = expected[i] * gain + (has_bias ? biases[i % width] : 0);
  }
  expect_within(out.values(), expected, [&](size_t i) { return ulp(expected[i], dtype) + slack[i]; });
}

const Case kEveryWidth("layer_norm: widths and dtypes", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : kWidths) {
      const Dims shape{width < 1024 ? 37 : 3, width};
      check(fixture, dtype, shape, fixture.normal(count_of(shape), dtype, 3));
    }
  }
});

const Case kEveryLayout("layer_norm: strides and ranks", [](Fixture& fixture) {
  for (const Dims& shape : {Dims{40}, Dims{5, 64}, Dims{2, 3, 100}, Dims{2, 2, 1, 2, 3, 2, 2, 8}}) {
    for (const Layout layout : kLayouts) {
      const DType dtype = fixture.pick(kFloatTypes);
      check(fixture, dtype, shape, fixture.normal(count_of(shape), dtype), layout);
    }
  }
});

const Case kHardRows("layer_norm: a large mean, a constant row, an outlier and a NaN", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : {33, 768, 4096, 40001}) {
      Values x = fixture.normal(4 * width, dtype);
      for (int64_t i = 0; i < width; ++i) {
        x[i] += dtype == kFloat32 ? 1e5 : 200;
        x[width + i] = -12345.678;
      }
      x[2 * width] = 3e4;
      x[4 * width - 1] = NAN;
      check(fixture, dtype, {4, width}, rounded(x, dtype));
    }
  }
});

const Case kRowBits("layer_norm: a row's bits depend on nothing else", [](Fixture& fixture) {
  for (const int64_t width : {128, 769, 4096}) {
    const Values x = fixture.normal(19 * width, kFloat32);
    const auto bits_of = [&](const Tensor& in) {
      const Tensor out = fixture.output(kFloat32, in.view().shape());
      fixture.run([&](const Context& context) { return layer_norm(context, out, in, {}); });
      return out.bits();
    };
    const auto all = bits_of(fixture.input(kFloat32, {19, width}, x));
    if (width % 8 == 0) expect_fast_path(fixture);
    const auto last = bits_of(fixture.input(kFloat32, {width}, {x.end() - width, x.end()}, Layout::kMisaligned));
    expect(last == std::vector(all.end() - width, all.end()), "the bits differ at width ", width);
  }
});

const Case kRefusals("layer_norm: empty tensors and bad arguments", [](Fixture& fixture) {
  const Tensor empty = fixture.output(kFloat32, {3, 0});
  fixture.run([&](const Context& context) { return layer_norm(context, empty, empty, {}); });
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const Tensor bias = fixture.output(kFloat32, {7});
  expect_error(fixture.attempt([&](const Context& context) { return layer_norm(context, out, out, {}, bias.view()); }),
               StatusCode::kInvalidArgument, "layer_norm: bias must have shape [8], got [7]");
  expect(out.untouched(), "a refused call wrote its output");
});

}  // namespace
}  // namespace ferrule::conformance
