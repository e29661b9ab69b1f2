#include "ferrule/elementwise.h"

#include "ops/check.h"
#include "ops/views.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

struct Operand {
  const char* name;
  std::optional<TensorView> tensor;
};

Status run(const Context& context, const char* op, ActivationFn activation, const TensorView& out, const char* x_name,
           const TensorView& x, const Operand& factor, const Operand& addend) {
  Check check(op);
  check.floats(x_name, x).output("out", out).like("out", out, x);
  for (const auto& [name, tensor] : {factor, addend}) {
    if (tensor) check.floats(name, *tensor).broadcasts(name, *tensor, x.shape());
  }
  if (!check) return check.error();

  Call call(context, op, x.device());
  if (x.element_count() == 0) return call.run_nothing();
  if (std::string_view(op) == "multiply_add") call.describe<graph::MultiplyAdd>(out, x, factor.tensor, addend.tensor);
  const Dims shape = x.rank() == 0 ? Dims{1} : x.shape();
  const auto rows = [&](const std::optional<TensorView>& tensor) {
    if (!tensor) return Rows{};
    // A value that all share is spread over one row, and not over all of them.
    if (tensor->element_count() > 1) return call.input(broadcast(*tensor, shape));
    const void* row = call.contiguous_input({tensor->data(), tensor->dtype(), {shape[-1]}, {0}, tensor->device()});
    return Rows::repeated(row, tensor->dtype(), x.element_count() / shape[-1], shape[-1]);
  };
  return call.run(
      GateArgs{call.output(broadcast(out, shape)), rows(x), activation, rows(factor.tensor), rows(addend.tensor)});
}

}  // namespace

Status swiglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "swiglu", ActivationFn::kSilu, out, "gate", gate, {"up", up}, {});
}

Status geglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "geglu", ActivationFn::kGelu, out, "gate", gate, {"up", up}, {});
}

Status sigmoid_glu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "sigmoid_glu", ActivationFn::kSigmoid, out, "gate", gate, {"up", up}, {});
}

Status multiply_add(const Context& context, const TensorView& out, const TensorView& x,
                    const std::optional<TensorView>& factor, const std::optional<TensorView>& addend) {
  return run(context, "multiply_add", ActivationFn::kNone, out, "x", x, {"factor", factor}, {"addend", addend});
}

}  // namespace ferrule
