#include "ferrule/norm.h"

#include <cmath>

#include "ops/check.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

Check check_norm(const char* op, const TensorView& x, const std::optional<TensorView>& weight,
                 const NormOptions& options) {
  Check check(op);
  check.tensor("x", x).floating("x", x).has_rows("x", x);
  if (check && weight) {
    check.tensor("weight", *weight).floating("weight", *weight).shape("weight", *weight, {x.size(-1)});
  }
  check.that(options.eps >= 0 && std::isfinite(options.eps), "eps must be finite and at least 0, got ", options.eps);
  check.that(std::isfinite(options.weight_offset), "weight_offset must be finite, got ", options.weight_offset);
  return check;
}

// `total` and `residual` are null for the plain norm.
Status run_norm(const Context& context, const char* op, const TensorView& out, const TensorView* total,
                const TensorView& x, const TensorView* residual, const std::optional<TensorView>& weight,
                const NormOptions& options) {
  Call call(context, op, x.device());
  if (x.element_count() == 0) return call.run_nothing();
  return call.run(NormArgs{
      .out = call.output(out),
      .x = call.input(x),
      .total = total != nullptr ? call.output(*total) : Rows{},
      .residual = residual != nullptr ? call.input(*residual) : Rows{},
      .weight = weight ? call.contiguous_input(*weight) : nullptr,
      .weight_dtype = weight ? weight->dtype() : x.dtype(),
      .weight_offset = options.weight_offset,
      .eps = options.eps,
  });
}

}  // namespace

Status rms_norm(const Context& context, const TensorView& out, const TensorView& x,
                const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("rms_norm", x, weight, options);
  check.output("out", out).like("out", out, x);
  if (!check) return check.error();
  return run_norm(context, "rms_norm", out, nullptr, x, nullptr, weight, options);
}

Status add_rms_norm(const Context& context, const TensorView& out, const TensorView& total, const TensorView& x,
                    const TensorView& residual, const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("add_rms_norm", x, weight, options);
  check.tensor("residual", residual).like("residual", residual, x);
  check.output("out[0]", out).like("out[0]", out, x).output("out[1]", total).like("out[1]", total, x);
  if (!check) return check.error();
  return run_norm(context, "add_rms_norm", out, &total, x, &residual, weight, options);
}

Status add_rms_norm_(const Context& context, const TensorView& x, const TensorView& residual,
                     const std::optional<TensorView>& weight, const NormOptions& options) {
  Check check = check_norm("add_rms_norm_", x, weight, options);
  check.output("x", x).output("residual", residual).like("residual", residual, x);
  if (!check) return check.error();
  return run_norm(context, "add_rms_norm_", x, &residual, x, &residual, weight, options);
}

}  // namespace ferrule
