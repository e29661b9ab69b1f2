#include <cmath>

#include "ops/norm_call.h"

namespace ferrule {
namespace {

Status run_add(const Context& context, const char* op, const TensorView& out, const TensorView& total,
               const TensorView& x, const TensorView& residual, const std::optional<TensorView>& weight,
               const NormOptions& options) {
  Call call(context, op, x.device());
  if (x.element_count() == 0) return call.run_nothing();
  NormArgs args = norm_args(call, out, x, weight, options);
  args.residual = call.input(residual);
  args.total = call.output(total);
  return call.run(args);
}

Rows weight_rows(Call& call, const TensorView& weight, const Rows& x, int64_t groups) {
  const void* data = call.contiguous_input(weight);
  if (groups == 1) return Rows::repeated(data, weight.dtype(), x.count, x.width);
  return call.input({data, weight.dtype(), {x.count / groups, groups, x.width}, {0, x.width, 1}, weight.device()});
}

}  // namespace

Check check_norm(const char* op, const TensorView& x, const std::optional<TensorView>& weight,
                 const NormOptions& options) {
  Check check(op);
  check.floats("x", x).has_rows("x", x);
  if (check && weight) {
    check.floats("weight", *weight).shape("weight", *weight, {x.size(-1)});
  }
  check.that(options.eps >= 0 && std::isfinite(options.eps), "eps must be finite and at least 0, got ", options.eps);
  check.that(std::isfinite(options.weight_offset), "weight_offset must be finite, got ", options.weight_offset);
  return check;
}

void check_gate(Check& check, const std::optional<TensorView>& gate, const TensorView& x) {
  if (gate) check.floats("gate", *gate).shape("gate", *gate, x.shape());
}

NormArgs norm_args(Call& call, const TensorView& out, const TensorView& x, const std::optional<TensorView>& weight,
                   const NormOptions& options, int64_t groups) {
  NormArgs args{call.output(out), call.input(x), {}, options.weight_offset, options.eps};
  if (weight) args.weight = weight_rows(call, *weight, args.x, groups);
  return args;
}

Status rms_norm(const Context& context, const TensorView& out, const TensorView& x,
                const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("rms_norm", x, weight, options);
  check.output("out", out).like("out", out, x);
  if (!check) return check.error();
  Call call(context, "rms_norm", x.device());
  if (x.element_count() == 0) return call.run_nothing();
  call.describe<graph::RmsNorm>(out, x, weight, options.eps, options.weight_offset);
  return call.run(norm_args(call, out, x, weight, options));
}

Status add_rms_norm(const Context& context, const TensorView& out, const TensorView& total, const TensorView& x,
                    const TensorView& residual, const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("add_rms_norm", x, weight, options);
  check.tensor("residual", residual).like("residual", residual, x);
  check.output("out[0]", out).like("out[0]", out, x).output("out[1]", total).like("out[1]", total, x);
  if (!check) return check.error();
  return run_add(context, "add_rms_norm", out, total, x, residual, weight, options);
}

Status add_rms_norm_(const Context& context, const TensorView& x, const TensorView& residual,
                     const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("add_rms_norm_", x, weight, options);
  check.output("x", x).output("residual", residual).like("residual", residual, x);
  if (!check) return check.error();
  return run_add(context, "add_rms_norm_", x, residual, x, residual, weight, options);
}

}  // namespace ferrule
