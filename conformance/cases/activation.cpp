#include <algorithm>
#include <numbers>

#include "conformance/fixture.h"
#include "ferrule/elementwise.h"

namespace ferrule::conformance {
namespace {

using enum DType;
using enum Activation;

constexpr std::array kKinds{kSilu, kSigmoid, kGelu, kGeluTanh, kQuickGelu, kRelu, kRelu2, kTanh};
// Around a GPU thread's 8 values, and each CPU's pair of vectors.
constexpr int64_t kWidths[] = {1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 1000};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activated(Activation kind, double x, double alpha = 1) {
  if (kind == kSilu || kind == kQuickGelu) return x * sigmoid((kind == kSilu ? alpha : 1.702) * x);
  if (kind == kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (kind == kGeluTanh) return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
  if (kind == kRelu || kind == kRelu2) return x < 0 ? 0 : (kind == kRelu ? x : x * x);
  return kind == kTanh ? std::tanh(x) : sigmoid(x);
}

Values expected_glu(const Values& gates, const Values& ups, const GluOptions& options) {
  const double limit = options.limit.value_or(INFINITY);
  Values expected;
  for (size_t i = 0; i < gates.size(); ++i) {
    expected.push_back(activated(options.kind, std::min(gates[i], limit), options.alpha) *
                       (std::clamp(ups[i], -limit, limit) + options.up_offset));
  }
  return expected;
}

void expect_close(const Tensor& out, const Values& exact) {
  const DType dtype = out.view().dtype();
  const Values expected = rounded(exact, dtype);
  expect_within(out.values(), expected,
                [&](size_t i) { return ulp(expected[i], dtype) + 1e-5 * std::abs(exact[i]) + 1e-12; });
}

GluOptions random_options(Fixture& fixture) {
  GluOptions options{fixture.pick(kKinds)};
  if (fixture.below(2) == 0) options = {kSilu, 1.702F};
  if (fixture.below(3) != 0) options.limit = fixture.pick(std::array{0.5F, 7.0F});
  options.up_offset = fixture.pick(std::array{0.0F, 1.0F});
  return options;
}

const Case kRange("activation: every kind and dtype, from tail to tail", [](Fixture& fixture) {
  Values all{-1e4, -200, -80, -1e-6, 1e-20, 90, 200, 1e4, INFINITY, NAN};
  for (int i = -1500; i <= 1500; ++i) all.push_back(i / 100.0);
  const Dims shape{static_cast<int64_t>(all.size())};
  for (const Activation kind : kKinds) {
    for (const DType dtype : kFloatTypes) {
      fixture.trying("kind ", static_cast<int>(kind), " ", dtype);
      Values values = rounded(all, dtype);
      const Tensor x = fixture.input(dtype, shape, values);
      fixture.run([&](const Context& context) { return activation(context, x, x, kind); });
      for (double& value : values) value = activated(kind, value);
      expect_close(x, values);
    }
  }
});

const Case kGlu("glu: every option, width and layout", [](Fixture& fixture) {
  for (const int64_t width : kWidths) {
    for (const Layout layout : kLayouts) {
      const GluOptions options = random_options(fixture);
      const DType dtype = fixture.pick(kFloatTypes);
      const DType up_type = fixture.below(2) == 0 ? dtype : fixture.pick(kFloatTypes);
      fixture.trying("kind ", static_cast<int>(options.kind), " ", dtype, " ", name_of(layout), ", width ", width);
      Values gates = fixture.normal(3 * width, dtype, 5);
      Values ups = fixture.normal(3 * width, up_type, 5);
      gates.front() = ups.back() = NAN;
      const Tensor gate = fixture.input(dtype, {3, width}, gates, layout);
      const Tensor up = fixture.input(up_type, {3, width}, ups, layout);
      const Tensor out = fixture.output(dtype, {3, width}, layout);
      fixture.run([&](const Context& context) { return glu(context, out, gate, up, options); });
      expect_close(out, expected_glu(gates, ups, options));
    }
  }
});

const Case kInterleaved("glu: even and odd columns are read in place", [](Fixture& fixture) {
  for (const int64_t width : kWidths) {
    for (const Layout layout : kLayouts) {
      const GluOptions options = random_options(fixture);
      const DType dtype = fixture.pick(kFloatTypes);
      fixture.trying(dtype, " ", name_of(layout), ", width ", width);
      const Values values = fixture.normal(6 * width, dtype, 5);
      const Tensor both = fixture.input(dtype, {3, 2 * width}, values, layout);
      const auto columns = [&](int64_t first) {
        const TensorView& all = both.view();
        return TensorView(static_cast<std::byte*>(all.data()) + first * all.stride(1) * size_of(dtype), dtype,
                          {3, width}, {all.stride(0), 2 * all.stride(1)}, all.device());
      };
      const Tensor out = fixture.output(dtype, {3, width});
      fixture.run([&](const Context& context) { return glu(context, out, columns(0), columns(1), options); });
      expect(layout == Layout::kTransposed || fixture.workspace_used() == 0, "it ran as ", fixture.kernel());
      std::array<Values, 2> parts;
      for (size_t i = 0; i < values.size(); ++i) parts[i % 2].push_back(values[i]);
      expect_close(out, expected_glu(parts[0], parts[1], options));
    }
  }
});

const Case kSameBits("glu: the bits of swiglu, geglu and sigmoid_glu", [](Fixture& fixture) {
  Values ups = fixture.normal(99, kFloat32);
  ups[0] = -0.0;
  const Tensor gate = fixture.input(kFloat32, {99}, fixture.normal(99, kFloat32, 3));
  const Tensor up = fixture.input(kFloat32, {99}, ups);
  for (const auto& form : {std::pair{kSilu, &swiglu}, {kGeluTanh, &geglu}, {kSigmoid, &sigmoid_glu}}) {
    const std::array out{fixture.output(kFloat32, {99}), fixture.output(kFloat32, {99})};
    fixture.run([&](const Context& context) { return glu(context, out[0], gate, up, {form.first}); });
    fixture.run([&](const Context& context) { return form.second(context, out[1], gate, up); });
    expect(out[0].bits() == out[1].bits(), "the bits differ for kind ", static_cast<int>(form.first));
  }
});

const Case kRefusals("glu: bad options write nothing", [](Fixture& fixture) {
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const auto refuses = [&](const GluOptions& options, const char* message) {
    expect_error(fixture.attempt([&](const Context& context) { return glu(context, out, out, out, options); }),
                 StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "a refused call wrote its output");
  };
  refuses({.kind = static_cast<Activation>(8)}, "kind must be one of Activation, got 8");
  refuses({.kind = kRelu, .alpha = 2}, "alpha must be 1 unless kind is SiLU, got 2");
  refuses({.alpha = NAN}, "alpha must be finite");
  refuses({.limit = 0}, "limit must be above 0, got 0");
  refuses({.up_offset = INFINITY}, "up_offset must be finite");
});

}  // namespace
}  // namespace ferrule::conformance
