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

void check_gated(Rig& rig, const Problem& problem) {
  const auto& [dtype, shape, options, layout, gate_dtype, weight_dtype] = problem;
  rig.trying(dtype, " ", shape, " ", name_of(layout), ", ", gate_dtype, " gate, ", weight_dtype, " weight, groups of ",
             options.group_size.value_or(0), options.norm_before_gate ? ", gate last" : ", gate first");
  const Values x = rig.normal(count_of(shape), dtype, 3);
  const Values gate = rig.normal(count_of(shape), gate_dtype, 3);
  const Values weight = rig.normal(shape[-1], weight_dtype);
  const Tensor gate_tensor = rig.input(gate_dtype, shape, gate, layout);
  const Tensor out = gated_norm_of(rig, rig.input(dtype, shape, x, layout), gate_tensor,
                                   rig.input(weight_dtype, {shape[-1]}, weight, layout), options, layout);
  expect_gated(out, expected_gated(x, gate, weight, options), options.route);
  expect_equal(gate_tensor.values(), gate);
}

const Case kEveryWidth("gated_rms_norm: widths, dtypes, orders and activations", [](Rig& rig) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t width : kWidths) {
      for (const bool norm_first : {true, false}) {
        const GatedNormOptions options{rig.pick(std::array{1e-6F, 0.5F}), rig.pick(kActivations), norm_first};
        check_gated(rig,
                    {dtype, {width < 1024 ? 37 : 2, width}, options, Layout::kDense, dtype, rig.pick(kFloatTypes)});
      }
    }
  }
});

const Case kGroups("gated_rms_norm: groups, strides and mixed dtypes", [](Rig& rig) {
  const std::pair<Dims, int64_t> sizes[] = {{{5, 512}, 128},        {{2, 3, 60}, 12}, {{7}, 1},
                                            {{2, 2, 2, 2, 48}, 16}, {{3, 64}, 64},    {{2, 2304}, 1152}};
  for (const auto& [shape, group_size] : sizes) {
    for (const Layout layout : kLayouts) {
      const GatedNormOptions options{1e-6F, rig.pick(kActivations), rig.below(2) == 0, group_size};
      const DType dtype = rig.pick(kFloatTypes);
      check_gated(rig, {dtype, shape, options, layout});
      check_gated(rig, {dtype, shape, options, layout, rig.pick(kFloatTypes), rig.pick(kFloatTypes)});
    }
  }
  rig.trying("groups with no gate and no weight");
  const Values x = rig.normal(96, kFloat32);
  expect_norm(
      gated_norm_of(rig, rig.input(kFloat32, {2, 48}, x), {}, {}, {.norm_before_gate = false, .group_size = 16}),
      normalised(x, 16, 1e-6F));
});

const Case kFused("gated_rms_norm: the fused route is one kernel, with no temporary", [](Rig& rig) {
  check_gated(rig, {kBFloat16, {2, 3, 4, 128}, {.route = Route::kFused}, Layout::kSliced, kBFloat16, kFloat32});
  expect_fast_path(rig);
  check_gated(rig, {kFloat16, {2, 3, 512}, {.group_size = 256}, Layout::kSliced});
  expect_fast_path(rig);
});

const Case kSplit("gated_rms_norm: the split route", [](Rig& rig) {
  for (const DType dtype : kFloatTypes) {
    for (const Layout layout : kLayouts) {
      const Dims shape{3, 5, rig.pick(std::array{128, 77, 1032})};
      check_gated(rig, {dtype,
                        shape,
                        {.activation = rig.pick(kActivations), .route = Route::kSplit},
                        layout,
                        rig.pick(kFloatTypes)});
      expect(rig.kernel().starts_with("split"), "it ran as ", rig.kernel());
    }
  }
});

const Case kInPlace("gated_rms_norm: out may be x or the gate", [](Rig& rig) {
  for (const GatedNormOptions& options : {GatedNormOptions{}, {.norm_before_gate = false}, {.route = Route::kSplit}}) {
    for (const Layout layout : kLayouts) {
      for (const int into : {0, 1}) {
        rig.trying(name_of(layout), " into input ", into);
        const Values values[] = {rig.normal(1200, kBFloat16), rig.normal(1200, kBFloat16)};
        const Tensor inputs[] = {rig.input(kBFloat16, {6, 200}, values[0], layout),
                                 rig.input(kBFloat16, {6, 200}, values[1], layout)};
        rig.run([&](const Context& context) {
          return gated_rms_norm(context, inputs[into], inputs[0], inputs[1], {}, options);
        });
        expect_gated(inputs[into], expected_gated(values[0], values[1], Values(200, 1), options), options.route);
      }
    }
  }
});

const Case kRowBits("gated_rms_norm: a row's bits depend on nothing else", [](Rig& rig) {
  for (const int64_t width : {128, 4096}) {
    for (const bool norm_first : {true, false}) {
      const GatedNormOptions options{.norm_before_gate = norm_first};
      const Values x = rig.normal(35 * width, kFloat32);
      const Tensor weight = rig.input(kFloat32, {width}, rig.normal(width, kFloat32));
      const Tensor rows = rig.input(kFloat32, {35, width}, x);
      const Tensor last = rig.input(kFloat32, {width}, {x.end() - width, x.end()}, Layout::kMisaligned);
      const auto all = gated_norm_of(rig, rows, rows, weight, options).bits();
      expect(gated_norm_of(rig, last, last, weight, options).bits() == std::vector(all.end() - width, all.end()),
             "the bits differ");
      expect(gated_norm_of(rig, rows, {}, weight, options).bits() == norm_of(rig, rows, weight).bits(),
             "no gate must give the plain norm");
    }
  }
});

const Case kExtremeGates("gated_rms_norm: gates of every size", [](Rig& rig) {
  Values gates{0, 1e-30, -1e-30, 1e30, -1e30, INFINITY, NAN, -200};
  for (int i = 0; i < 504; ++i) gates.push_back(-100 + 0.3 * i);
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const Activation activation : kActivations) {
      const GatedNormOptions options{0, activation};
      const Values gate = rounded(gates, dtype);
      const Values expected = expected_gated(Values(512, 1), gate, Values(512, 1), options);
      const Tensor out =
          gated_norm_of(rig, rig.input(dtype, {512}, Values(512, 1)), rig.input(dtype, {512}, gate), {}, options);
      // Subnormal fp32 numbers have fewer digits than the bound asks for.
      expect_within(out.values(), expected, [&](size_t i) {
        return dtype == kFloat32 ? 1e-5 * std::max(std::abs(expected[i]), 0x1p-126) : ulp(expected[i], dtype);
      });
    }
  }
});

const Case kEveryPath("gated_rms_norm: no path ignores the activation", [](Rig& rig) {
  for (const Route route : {Route::kFused, Route::kSplit}) {
    for (const int64_t width : {5, 128, 20000}) {
      const Tensor ones = rig.input(kFloat32, {width}, Values(width, 1));
      const Tensor twos = rig.input(kFloat32, {width}, Values(width, 2));
      for (const auto& [activation, value] : {std::pair{Activation::kSilu, 1.7616}, {Activation::kSigmoid, 0.8808}}) {
        const Tensor out = gated_norm_of(rig, ones, twos, ones, {.activation = activation, .route = route});
        expect_within(out.values(), Values(width, value), [](size_t /*i*/) { return 1e-4; });
      }
    }
    check_gated(rig, {kBFloat16, {0, 128}, {.route = route}});
  }
});

const Case kRefusals("gated_rms_norm: bad arguments write nothing", [](Rig& rig) {
  const Tensor x = rig.input(kFloat32, {2, 8}, Values(16, 1));
  const Tensor out = rig.output(kFloat32, {2, 8});
  const auto refuses = [&](const TensorView& gate, const GatedNormOptions& options, std::string_view message) {
    expect_error(gated_rms_norm(rig.context(), out, x, gate, {}, options), StatusCode::kInvalidArgument, message);
    expect(out.untouched(), "out was written");
  };
  refuses(rig.output(kFloat32, {8}), {}, "gated_rms_norm: gate must have shape [2, 8], got [8]");
  refuses(x, {.group_size = 3}, "group_size must be a positive divisor of the row's 8 values, got 3");
  refuses(x, {.group_size = 0}, "group_size must be a positive divisor");
  refuses(x, {.group_size = 4, .route = Route::kSplit}, "group_size must be the whole row of 8 on the split route");
  refuses(x, {.norm_before_gate = false, .route = Route::kSplit}, "norm_before_gate must be true on the split route");
  refuses(x, {.route = Route::kSplit}, "workspace must have");
});

}  // namespace
}  // namespace ferrule::conformance
