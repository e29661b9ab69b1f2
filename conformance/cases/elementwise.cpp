#include "ferrule/elementwise.h"

#include <numbers>

#include "conformance/rig.h"

namespace ferrule::conformance {
namespace {

using enum DType;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Glu {
  const char* name;
  decltype(&swiglu) op;
  double (*curve)(double);
};

constexpr std::array kGlus{
    Glu{"swiglu", swiglu, [](double x) { return x * sigmoid(x); }},
    Glu{"geglu", geglu,
        [](double x) { return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)); }},
    Glu{"sigmoid_glu", sigmoid_glu, sigmoid},
};

const Case kGlu("swiglu, geglu and sigmoid_glu: every dtype, width and layout, in place too", [](Rig& rig) {
  for (const int64_t width : {1, 7, 16, 33, 1000, 20001}) {
    for (const Layout layout : kLayouts) {
      const Glu glu = rig.pick(kGlus);
      const DType dtype = rig.pick(kFloatTypes);
      const DType up_type = rig.pick(kFloatTypes);
      rig.trying(glu.name, " ", dtype, " ", name_of(layout), ", width ", width);
      Values gates = rig.normal(3 * width, dtype, 3);
      gates[0] = rounded(rig.pick(std::array<double, 6>{-1e4, -80, 0, 90, 1e4, NAN}), dtype);
      const Values ups = rig.normal(3 * width, up_type);
      const Tensor gate = rig.input(dtype, {3, width}, gates, layout);
      const Tensor up = rig.input(up_type, {3, width}, ups, layout);
      const Tensor fresh = rig.output(dtype, {3, width}, rig.pick(kLayouts));
      const Tensor& out = rig.below(2) == 0 ? gate : fresh;
      rig.run([&](const Context& context) { return glu.op(context, out, gate, up); });
      Values expected;
      for (size_t i = 0; i < gates.size(); ++i) expected.push_back(glu.curve(gates[i]) * ups[i]);
      expect_within(out.values(), expected,
                    [&](size_t i) { return ulp(expected[i], dtype) + 1e-5 * std::abs(expected[i]) + 1e-12; });
    }
  }
});

const Case kMultiplyAdd("multiply_add: operands broadcast, or are left out", [](Rig& rig) {
  const std::vector<std::optional<Dims>> shapes{{}, Dims{}, Dims{37}, Dims{5, 1}, Dims{5, 37}};
  for (const auto& factor_shape : shapes) {
    for (const auto& addend_shape : shapes) {
      const DType dtype = rig.pick(kFloatTypes);
      const Layout layout = rig.pick(kLayouts);
      rig.trying(dtype, " ", name_of(layout), ", ", factor_shape.value_or(Dims{0}), " and ",
                 addend_shape.value_or(Dims{0}));
      // Products of these are exact in fp32.
      Values expected = rounded(rig.normal(185, kBFloat16), dtype);
      const Tensor x = rig.input(dtype, {5, 37}, expected, layout);
      std::vector<Tensor> kept;
      const auto operand = [&](const std::optional<Dims>& shape, const auto& apply) -> std::optional<TensorView> {
        if (!shape) return {};
        const Values values = rig.normal(count_of(*shape), kBFloat16);
        for (size_t i = 0; i < 185; ++i)
          expected[i] = apply(expected[i], values[values.size() == 5 ? i / 37 : i % values.size()]);
        return kept.emplace_back(rig.input(rig.pick(std::array{kFloat32, kBFloat16}), *shape, values)).view();
      };
      const auto factor = operand(factor_shape, std::multiplies{});
      const auto addend = operand(addend_shape, std::plus{});
      const Tensor out = rig.output(dtype, {5, 37}, layout);
      rig.run([&](const Context& context) { return multiply_add(context, out, x, factor, addend); });
      expect_equal(out.values(), rounded(rounded(expected, kFloat32), dtype));
    }
  }
});

const Case kRefusals("swiglu: empty tensors and bad arguments write nothing", [](Rig& rig) {
  const Tensor out = rig.output(kFloat32, {2, 8});
  const Tensor other = rig.output(kFloat32, {3, 8});
  const Tensor empty = rig.output(kFloat32, {0, 8});
  rig.run([&](const Context& context) { return swiglu(context, empty, empty, empty); });
  expect_error(rig.attempt([&](const Context& context) { return swiglu(context, out, out, other); }),
               StatusCode::kInvalidArgument, "swiglu: up must broadcast to shape [2, 8], got [3, 8]");
  expect(out.untouched(), "a refused call wrote its output");
});

}  // namespace
}  // namespace ferrule::conformance
