#include <cstdlib>

#include "ops/norm_call.h"
#include "ops/views.h"

namespace ferrule {
namespace {

constexpr int64_t kLeastSplitRows = 1024;

bool is_switched_on(const char* variable) noexcept {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

// Read as the library loads, so that one call never takes two routes in one process.
const bool kPrefersSplit =
    is_switched_on("FERRULE_SPLIT_GATED_RMS_NORM") || is_switched_on("XLLM_NATIVE_SPLIT_GATED_RMS_NORM");

void check_options(Check& check, const GatedNormOptions& options, int64_t width) {
  check.activation(options.activation);
  check.that(options.route <= Route::kSplit, "route must be auto (0), fused (1) or split (2), got ",
             static_cast<int>(options.route));
  if (options.group_size) check.divides("group_size", *options.group_size, width);
  if (options.route != Route::kSplit) return;
  check.that(options.norm_before_gate, "norm_before_gate must be true on the split route, got false");
  check.that(options.group_size.value_or(width) == width, "group_size must be the whole row of ", width,
             " on the split route, got ", options.group_size.value_or(width));
}

// The activation goes first, since `out` may be the gate.
Status run_split(Call& call, const NormArgs& norm, const Rows& gate, Activation activation) {
  const Rows activated = call.temporary(norm.x.dtype, gate.count, gate.width);
  call.set_route("split");
  call.run_first(GateArgs{activated, gate, activation_fn_of(activation), {}});
  call.run_first(norm);
  return call.run(GateArgs{norm.out, activated, ActivationFn::kNone, norm.out});
}

}  // namespace

Status gated_rms_norm(const Context& context, const TensorView& out, const TensorView& x,
                      const std::optional<TensorView>& gate, const std::optional<TensorView>& weight,
                      const GatedNormOptions& options) {
  const NormOptions plain{.eps = options.eps};
  Check check = check_norm("gated_rms_norm", x, weight, plain);
  check_gate(check, gate, x);
  check.output("out", out).like("out", out, x);
  if (check) check_options(check, options, x.size(-1));
  if (!check) return check.error();

  Call call(context, "gated_rms_norm", x.device());
  if (x.element_count() == 0) return call.run_nothing();
  const int64_t groups = x.size(-1) / options.group_size.value_or(x.size(-1));
  NormArgs args = norm_args(call, in_groups(out, groups), in_groups(x, groups), weight, plain, groups);
  if (!gate) return call.run(args);

  const Rows gate_rows = call.input(in_groups(*gate, groups));
  const bool chooses_split = options.route == Route::kAuto && kPrefersSplit && options.norm_before_gate &&
                             groups == 1 && x.rank() == 2 && x.size(0) >= kLeastSplitRows && !context.batch_invariant;
  if (options.route == Route::kSplit || chooses_split) return run_split(call, args, gate_rows, options.activation);
  args.gate = gate_rows;
  args.activation = options.activation;
  args.norm_before_gate = options.norm_before_gate;
  return call.run(args);
}

}  // namespace ferrule
