#include "ferrule/elementwise.h"

#include <numbers>

#include "conformance/fixture.h"

namespace ferrule::conformance {
namespace {

using enum DType;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Glu {
  const char* name;
  decltype(&swiglu) op;
  double (*activation)(double);
};

constexpr std::array kGlus{
    Glu{"swiglu", swiglu, [](double x) { return x * sigmoid(x); }},
    Glu{"geglu", geglu,
        [](double x) { return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)); }},
    Glu{"sigmoid_glu", sigmoid_glu, sigmoid},
};

const Case kGlu("swiglu, geglu and sigmoid_glu: every dtype, width and layout, in place too", [](Fixture& fixture) {
  for (const int64_t width : {1, 7, 16, 33, 1000, 20001}) {
    for (const Layout layout : kLayouts) {
      const Glu glu = fixture.pick(kGlus);
      const DType dtype = fixture.pick(kFloatTypes);
      const DType up_type = fixture.pick(kFloatTypes);
      fixture.trying(glu.name, " ", dtype, " ", name_of(layout), ", width ", width);
      Values gates = fixture.normal(3 * width, dtype, 3);
      gates[0] = rounded(fixture.pick(std::array<double, 6>{-1e4, -80, 0, 90, 1e4, NAN}), dtype);
      const Values ups = fixture.normal(3 * width, up_type);
      const Tensor gate = fixture.input(dtype, {3, width}, gates, layout);
      const Tensor up = fixture.input(up_type, {3, width}, ups, layout);
      const Tensor fresh = fixture.output(dtype, {3, width}, fixture.pick(kLayouts));
      const Tensor& out = fixture.below(2) == 0 ? gate : fresh;
      fixture.run([&](const Context& context) { return glu.op(context, out, gate, up); });
      Values expected;
      for (size_t i = 0; i < gates.size(); ++i) expected.push_back(glu.activation(gates[i]) * ups[i]);
      expect_within(out.values(), expected,
                    [&](size_t i) { return ulp(expected[i], dtype) + 1e-5 * std::abs(expected[i]) + 1e-12; });
    }
  }
});

const Case kMultiplyAdd("multiply_add: operands broadcast, or are left out", [](Fixture& fixture) {
  const std::vector<std::optional<Dims>> shapes{{}, Dims{}, Dims{37}, Dims{5, 1}, Dims{5, 37}};
  for (const auto& factor_shape : shapes) {
    for (const auto& addend_shape : shapes) {
      const DType dtype = fixture.pick(kFloatTypes);
      const Layout layout = fixture.pick(kLayouts);
      fixture.trying(dtype, " ", name_of(layout), ", ", factor_shape.value_or(Dims{0}), " and ",
                     addend_shape.value_or(Dims{0}));
      // Products of these are exact in fp32.
      Values expected = rounded(fixture.normal(185, kBFloat16), dtype);
      const Tensor x = fixture.input(dtype, {5, 37}, expected, layout);
      std::vector<Tensor> kept;
      const auto operand = [&](const std::optional<Dims>& shape, const auto& apply) -> std::optional<TensorView> {
        if (!shape) return {};
        const Values values = fixture.normal(count_of(*shape), kBFloat16);
        for (size_t i = 0; i < 185; ++i)
          expected[i] = apply(expected[i], values[values.size() == 5 ? i / 37 : i % values.size()]);
        return kept.emplace_back(fixture.input(fixture.pick(std::array{kFloat32, kBFloat16}), *shape, values)).view();
      };
      const auto factor = operand(factor_shape, std::multiplies{});
      const auto addend = operand(addend_shape, std::plus{});
      const Tensor out = fixture.output(dtype, {5, 37}, layout);
      fixture.run([&](const Context& context) { return multiply_add(context, out, x, factor, addend); });
      expect_equal(out.values(), rounded(rounded(expected, kFloat32), dtype));
    }
  }
});

const Case kRefusals("swiglu: empty tensors and bad arguments write nothing", [](Fixture& fixture) {
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const Tensor other = fixture.output(kFloat32, {3, 8});
  const Tensor empty = fixture.output(kFloat32, {0, 8});
  fixture.run([&](const Context& context) { return swiglu(context, empty, empty, empty); });
  expect_error(fixture.attempt([&](const Context& context) { return swiglu(context, out, out, other); }),
               StatusCode::kInvalidArgument, "swiglu: up must broadcast to shape [2, 8], got [3, 8]");
  expect(out.untouched(), "a refused call wrote its output");
});

}  // namespace
}  // namespace ferrule::conformance
