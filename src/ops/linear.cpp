#include "ferrule/linear.h"

#include "ops/views.h"
#include "ops/weight.h"

namespace ferrule {

Status linear(const Context& context, const TensorView& out, const TensorView& x, const TensorView& weight,
              const std::optional<TensorView>& bias) {
  Check check("linear");
  check.floats("x", x).has_rows("x", x).floats("weight", weight);
  check.rank("weight", weight, 2);
  if (!check) return check.error();
  check.shape("x", x, with_width(x.shape(), weight.size(1)));
  if (bias) check.floats("bias", *bias).shape("bias", *bias, {weight.size(0)});
  check.output("out", out).dtype("out", out, {x.dtype()}).shape("out", out, with_width(x.shape(), weight.size(0)));
  if (!check) return check.error();

  Call call(context, "linear", x.device());
  if (out.element_count() == 0) return call.run_nothing();
  const Rows product = call.output(out);
  const auto finish = [&](const auto& args) {
    if (!bias) return call.run(args);
    const Rows addend = Rows::repeated(call.contiguous_input(*bias), bias->dtype(), product.count, product.width);
    call.run_first(args);
    return call.run(GateArgs{product, product, ActivationFn::kNone, {}, addend});
  };
  if (x.size(-1) == 0) return finish(FillArgs{product.as_bytes(), 0});
  MatmulArgs args{product, call.input(x), stored_rows(call, as_weight(weight))};
  args.may_round = false;
  return finish(args);
}

}  // namespace ferrule
