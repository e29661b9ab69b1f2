#include "ferrule/linear.h"

#include "conformance/fixture.h"

namespace ferrule::conformance {
namespace {

using enum DType;

void check_linear(Fixture& fixture, DType dtype, DType weight_type, int64_t tokens, int64_t rows, int64_t width,
                  Layout layout, bool may_have_bias = true) {
  fixture.trying(dtype, " by ", weight_type, " ", name_of(layout), ", ", tokens, " x ", rows, " x ", width);
  const bool has_bias = may_have_bias && fixture.below(2) == 0;
  const Values xs = fixture.normal(tokens * width, dtype);
  const Values weights = fixture.normal(rows * width, weight_type);
  const Values biases = fixture.normal(rows, weight_type);
  Values expected;
  Values bounds;
  for (int64_t i = 0; i < tokens * rows; ++i) {
    double sum = 0;
    double size = 0;
    for (int64_t k = 0; k < width; ++k) {
      const double term = xs[i / rows * width + k] * weights[i % rows * width + k];
      sum += term;
      size += std::abs(term);
    }
    expected.push_back(sum + (has_bias ? biases[i % rows] : 0));
    bounds.push_back(ulp(sum, dtype) + ulp(expected.back(), dtype) + 1e-6 * size);
  }
  const Tensor x = fixture.input(dtype, {tokens, width}, xs, layout);
  const Tensor weight = fixture.input(weight_type, {rows, width}, weights, layout);
  const Tensor bias = fixture.input(weight_type, {rows}, biases, layout);
  const Tensor out = fixture.output(dtype, {tokens, rows}, layout);
  fixture.run([&](const Context& context) {
    return linear(context, out, x, weight, has_bias ? std::optional(bias.view()) : std::nullopt);
  });
  expect_within(out.values(), expected, [&](size_t i) { return bounds[i]; });
}

const Case kSizes("linear: no operand is rounded, at any size", [](Fixture& fixture) {
  constexpr int64_t kShapes[][3] = {{1, 37, 1288},   {1, 3, 5},      {3, 16, 2048},   {6, 50, 136},  {9, 17, 64},
                                    {31, 5, 33},     {32, 113, 258}, {65, 33, 520},   {300, 20, 31}, {13, 9, 8},
                                    {101, 150, 776}, {131, 530, 40}, {35, 140, 2122}, {2, 3, 0},     {0, 3, 8}};
  for (const DType dtype : kFloatTypes) {
    for (const auto& [tokens, rows, width] : kShapes) {
      check_linear(fixture, dtype, dtype, tokens, rows, width, Layout::kDense);
      check_linear(fixture, dtype, fixture.pick(kFloatTypes), tokens, rows, width, fixture.pick(kLayouts));
    }
  }
});

const Case kManyTokens("linear: enough tokens for each thread to take its own", [](Fixture& fixture) {
  for (const Layout layout : {Layout::kDense, Layout::kSliced})
    check_linear(fixture, kBFloat16, kBFloat16, 1565, 515, 22, layout);
});

// A width that is no multiple of 32 ends within a block load. Sliced rows have NaN after that end.
const Case kXmxTiles("linear: around XMX's tiles", [](Fixture& fixture) {
  constexpr int64_t kShapes[][3] = {{9, 63, 32},    {31, 64, 40},   {32, 65, 56},   {33, 72, 136},
                                    {255, 255, 32}, {256, 256, 48}, {257, 257, 40}, {290, 264, 72}};
  for (const DType dtype : {kBFloat16, kFloat16}) {
    for (const auto& [tokens, rows, width] : kShapes) {
      check_linear(fixture, dtype, dtype, tokens, rows, width,
                   fixture.pick(std::array{Layout::kDense, Layout::kSliced}), false);
      fixture.expect_kernel("xmx_emulated", "xmx2d_matmul");
    }
  }
});

const Case kRefusals("linear: bad arguments write nothing", [](Fixture& fixture) {
  const Tensor out = fixture.output(kFloat32, {2, 3});
  const Tensor x = fixture.output(kFloat32, {2, 8});
  const auto refuses = [&](const Tensor& weight, const Tensor& bias, const char* message) {
    expect_error(fixture.attempt([&](const Context& context) { return linear(context, out, x, weight, bias); }),
                 StatusCode::kInvalidArgument, message);
  };
  refuses(fixture.output(kFloat32, {3, 9}), fixture.output(kFloat32, {3}), "x must have shape [2, 9], got [2, 8]");
  refuses(fixture.output(kUInt8, {3, 8}), fixture.output(kFloat32, {3}), "weight must be float32");
  refuses(fixture.output(kFloat32, {3, 8}), fixture.output(kFloat32, {2}), "bias must have shape [3], got [2]");
  expect(out.untouched(), "a refused call wrote its output");
});

}  // namespace
}  // namespace ferrule::conformance
