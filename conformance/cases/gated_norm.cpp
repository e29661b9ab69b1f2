#include "conformance/cases/norms.h"

namespace ferrule::conformance {
namespace {

using enum DType;

constexpr std::array kActivations = {Activation::kSilu, Activation::kSigmoid};

Values expected_gated(Values x, const Values& gate, const Values& weight, const GatedNormOptions& options) {
  const auto apply_gate = [&] {
    for (size_t i = 0; i < gate.size(); ++i) {
      x[i] *= (options.activation == Activation::kSilu ? gate[i] : 1) / (1 + std::exp(-gate[i]));
    }
  };
  if (!options.norm_before_gate) apply_gate();
  x = normalised(x, options.group_size.value_or(weight.size()), options.eps);
  if (options.norm_before_gate) apply_gate();
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i % weight.size()];
  return x;
}

void expect_gated(const Tensor& out, const Values& expected, Route route) {
  if (route != Route::kSplit) return expect_norm(out, expected);
  const DType dtype = out.view().dtype();
  expect_within(out.values(), expected, [&](size_t i) {
    return 1e-6 + 3 * (dtype == kFloat32 ? 1e-5 * std::abs(expected[i]) : ulp(expected[i], dtype));
  });
}

struct Problem {
  DType dtype;
  Dims shape;
  GatedNormOptions options = {};
  Layout layout = Layout::kDense;
  DType gate_dtype = dtype;
  DType weight_dtype = dtype;
};

void check_gated(Fixture& fixture, const Problem& problem) {
  const auto& [dtype, shape, options, layout, gate_dtype, weight_dtype] = problem;
  fixture.trying(dtype, " ", shape, " ", name_of(layout), ", ", gate_dtype, " gate, ", weight_dtype,
                 " weight, groups of ", options.group_size.value_or(0),
                 options.norm_before_gate ? ", gate last" : ", gate first");
  const Values x = fixture.normal(count_of(shape), dtype, 3);
  const Values gate = fixture.normal(count_of(shape), gate_dtype, 3);
  const Values weight = fixture.normal(shape[-1], weight_dtype);
  const Tensor gate_tensor = fixture.input(gate_dtype, shape, gate, layout);
  const Tensor out = gated_norm_of(fixture, fixture.input(dtype, shape, x, layout), gate_tensor,
                                   fixture.input(weight_dtype, {shape[-1]}, weight, layout), options, layout);
  expect_gated(out, expected_gated(x, gate, weight, options), options.route);
  expect_equal(gate_tensor.values(), gate);
}

const Case kEveryWidth("gated_rms_norm: widths, dtypes, orders and activations", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : kWidths) {
      for (const bool norm_first : {true, false}) {
        const GatedNormOptions options{fixture.pick(std::array{1e-6F, 0.5F}), fixture.pick(kActivations), norm_first};
        check_gated(fixture,
                    {dtype, {width < 1024 ? 37 : 2, width}, options, Layout::kDense, dtype, fixture.pick(kFloatTypes)});
      }
    }
  }
});

const Case kGroups("gated_rms_norm: groups, strides and mixed dtypes", [](Fixture& fixture) {
  const std::pair<Dims, int64_t> sizes[] = {{{5, 512}, 128},        {{2, 3, 60}, 12}, {{7}, 1},
                                            {{2, 2, 2, 2, 48}, 16}, {{3, 64}, 64},    {{2, 2304}, 1152}};
  for (const auto& [shape, group_size] : sizes) {
    for (const Layout layout : kLayouts) {
      const GatedNormOptions options{1e-6F, fixture.pick(kActivations), fixture.below(2) == 0, group_size};
      const DType dtype = fixture.pick(kFloatTypes);
      check_gated(fixture, {dtype, shape, options, layout});
      check_gated(fixture, {dtype, shape, options, layout, fixture.pick(kFloatTypes), fixture.pick(kFloatTypes)});
    }
  }
  fixture.trying("groups with no gate and no weight");
  const Values x = fixture.normal(96, kFloat32);
  expect_norm(gated_norm_of(fixture, fixture.input(kFloat32, {2, 48}, x), {}, {},
                            {.norm_before_gate = false, .group_size = 16}),
              normalised(x, 16, 1e-6F));
});

const Case kFused("gated_rms_norm: the fused route is one kernel, with no temporary", [](Fixture& fixture) {
  check_gated(fixture, {kBFloat16, {2, 3, 4, 128}, {.route = Route::kFused}, Layout::kSliced, kBFloat16, kFloat32});
  expect_fast_path(fixture);
  check_gated(fixture, {kFloat16, {2, 3, 512}, {.group_size = 256}, Layout::kSliced});
  expect_fast_path(fixture);
});

const Case kSplit("gated_rms_norm: the split route", [](Fixture& fixture) {
  for (const DType dtype : kFloatTypes) {
    for (const Layout layout : kLayouts) {
      const Dims shape{3, 5, fixture.pick(std::array{128, 77, 1032})};
      check_gated(fixture, {dtype,
                            shape,
                            {.activation = fixture.pick(kActivations), .route = Route::kSplit},
                            layout,
                            fixture.pick(kFloatTypes)});
      expect(fixture.kernel().starts_with("split"), "it ran as ", fixture.kernel());
    }
  }
});

const Case kInPlace("gated_rms_norm: out may be x or the gate", [](Fixture& fixture) {
  for (const GatedNormOptions& options : {GatedNormOptions{}, {.norm_before_gate = false}, {.route = Route::kSplit}}) {
    for (const Layout layout : kLayouts) {
      for (const int into : {0, 1}) {
        fixture.trying(name_of(layout), " into input ", into);
        const Values values[] = {fixture.normal(1200, kBFloat16), fixture.normal(1200, kBFloat16)};
        const Tensor inputs[] = {fixture.input(kBFloat16, {6, 200}, values[0], layout),
                                 fixture.input(kBFloat16, {6, 200}, values[1], layout)};
        fixture.run([&](const Context& context) {
          return gated_rms_norm(context, inputs[into], inputs[0], inputs[1], {}, options);
        });
        expect_gated(inputs[into], expected_gated(values[0], values[1], Values(200, 1), options), options.route);
      }
    }
  }
});

const Case kRowBits("gated_rms_norm: a row's bits depend on nothing else", [](Fixture& fixture) {
  for (const int64_t width : {128, 4096}) {
    for (const bool norm_first : {true, false}) {
      const GatedNormOptions options{.norm_before_gate = norm_first};
      const Values x = fixture.normal(35 * width, kFloat32);
      const Tensor weight = fixture.input(kFloat32, {width}, fixture.normal(width, kFloat32));
      const Tensor rows = fixture.input(kFloat32, {35, width}, x);
      const Tensor last = fixture.input(kFloat32, {width}, {x.end() - width, x.end()}, Layout::kMisaligned);
      const auto all = gated_norm_of(fixture, rows, rows, weight, options).bits();
      expect(gated_norm_of(fixture, last, last, weight, options).bits() == std::vector(all.end() - width, all.end()),
             "the bits differ");
      expect(gated_norm_of(fixture, rows, {}, weight, options).bits() == norm_of(fixture, rows, weight).bits(),
             "no gate must give the plain norm");
    }
  }
});

const Case kExtremeGates("gated_rms_norm: gates of every size", [](Fixture& fixture) {
  Values gates{0, 1e-30, -1e-30, 1e30, -1e30, INFINITY, NAN, -200};
  for (int i = 0; i < 504; ++i) gates.push_back(-100 + 0.3 * i);
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const Activation activation : kActivations) {
      const GatedNormOptions options{0, activation};
      const Values gate = rounded(gates, dtype);
      const Values expected = expected_gated(Values(512, 1), gate, Values(512, 1), options);
      const Tensor out = gated_norm_of(fixture, fixture.input(dtype, {512}, Values(512, 1)),
                                       fixture.input(dtype, {512}, gate), {}, options);
      // Subnormal fp32 numbers have fewer digits than the bound asks for.
      expect_within(out.values(), expected, [&](size_t i) {
        return dtype == kFloat32 ? 1e-5 * std::max(std::abs(expected[i]), 0x1p-126) : ulp(expected[i], dtype);
      });
    }
  }
});

const Case kEveryPath("gated_rms_norm: no path ignores the activation", [](Fixture& fixture) {
  for (const Route route : {Route::kFused, Route::kSplit}) {
    for (const int64_t width : {5, 128, 20000}) {
      const Tensor ones = fixture.input(kFloat32, {width}, Values(width, 1));
      const Tensor twos = fixture.input(kFloat32, {width}, Values(width, 2));
      for (const auto& [activation, value] : {std::pair{Activation::kSilu, 1.7616}, {Activation::kSigmoid, 0.8808}}) {
        const Tensor out = gated_norm_of(fixture, ones, twos, ones, {.activation = activation, .route = route});
        expect_within(out.values(), Values(width, value), [](size_t /*i*/) { return 1e-4; });
      }
    }
    check_gated(fixture, {kBFloat16, {0, 128}, {.route = route}});
  }
});

const Case kRefusals("gated_rms_norm: bad arguments write nothing", [](Fixture& fixture) {
  const Tensor x = fixture.input(kFloat32, {2, 8}, Values(16, 1));
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const auto refuses = [&](const TensorView& gate, const GatedNormOptions& options, std::string_view message) {
    expect_error(gated_rms_norm(fixture.context(), out, x, gate, {}, options), StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "out was written");
  };
  refuses(fixture.output(kFloat32, {8}), {}, "gated_rms_norm: gate must have shape [2, 8], got [8]");
  refuses(x, {.group_size = 3}, "group_size must be a positive divisor of the row's 8 values, got 3");
  refuses(x, {.group_size = 0}, "group_size must be a positive divisor");
  refuses(x, {.group_size = 4, .route = Route::kSplit}, "group_size must be the whole row of 8 on the split route");
  refuses(x, {.norm_before_gate = false, .route = Route::kSplit}, "norm_before_gate must be true on the split route");
  refuses(x, {.route = Route::kSplit}, "workspace must have");
});

}  // namespace
}  // namespace ferrule::conformance
