#include "ops/norm_call.h"

namespace ferrule {

Status layer_norm(const Context& context, const TensorView& out, const TensorView& x,
                  const std::optional<TensorView>& weight, const std::optional<TensorView>& bias,
                  const LayerNormOptions& options) {
  Check check = check_norm("layer_norm", x, weight, {options.eps, options.weight_offset});
  if (check && bias) check.floats("bias", *bias).shape("bias", *bias, {x.size(-1)});
  check.output("out", out).like("out", out, x);
  if (!check) return check.error();

  Call call(context, "layer_norm", x.device());
  if (x.element_count() == 0) return call.run_nothing();
  const Rows rows = call.input(x);
  const auto repeated = [&](const std::optional<TensorView>& vector) {
    return vector ? Rows::repeated(call.contiguous_input(*vector), vector->dtype(), rows.count, rows.width) : Rows{};
  };
  // With no weight, kernels take the offset alone as the gain.
  return call.run(LayerNormArgs{call.output(out), rows, repeated(weight), repeated(bias),
                                weight ? options.weight_offset : 1, options.eps});
}

}  // namespace ferrule
