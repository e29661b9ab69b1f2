#include "ferrule/elementwise.h"

#include <cmath>

#include "ops/check.h"
#include "ops/views.h"
#include "runtime/call.h"

namespace ferrule {
namespace {

struct Operand {
  const char* name;
  std::optional<TensorView> tensor;
};

void check_options(Check& check, const GluOptions& options) {
  check.that(options.kind <= Activation::kTanh, "kind must be one of Activation, got ", static_cast<int>(options.kind));
  check.that(std::isfinite(options.alpha), "alpha must be finite, got ", options.alpha);
  check.that(options.alpha == 1 || options.kind == Activation::kSilu, "alpha must be 1 unless kind is SiLU, got ",
             options.alpha);
  check.that(options.limit.value_or(1) > 0, "limit must be above 0, got ", options.limit.value_or(1));
  check.that(std::isfinite(options.up_offset), "up_offset must be finite, got ", options.up_offset);
}

void set_options(GateArgs& args, const GluOptions& options) {
  args.activation = activation_fn_of(options.kind);
  args.alpha = options.kind == Activation::kQuickGelu ? kQuickGeluAlpha : options.alpha;
  args.limit = options.limit.value_or(INFINITY);
  args.factor_offset = options.up_offset;
  args.clamps = options.limit || options.up_offset != 0;
}

/// The tensor whose even and odd columns these are, if there is one. Single columns need no copy as they are.
std::optional<TensorView> interleaved(const TensorView& even, const TensorView& odd) {
  if (even.rank() == 0 || even.size(-1) < 2 || even.stride(-1) != 2 || even.dtype() != odd.dtype() ||
      even.shape() != odd.shape() || even.strides() != odd.strides() ||
      reinterpret_cast<uintptr_t>(odd.data()) - reinterpret_cast<uintptr_t>(even.data()) !=
          static_cast<uintptr_t>(size_of(even.dtype())))
    return std::nullopt;
  return TensorView(even.data(), even.dtype(), with_width(even.shape(), 2 * even.size(-1)),
                    with_width(even.strides(), 1), even.device());
}

/// Without options there is no activation.
Status run(const Context& context, const char* op, const std::optional<GluOptions>& options, const TensorView& out,
           const char* x_name, const TensorView& x, const Operand& factor, const Operand& addend) {
  Check check(op);
  check.floats(x_name, x).output("out", out).like("out", out, x);
  for (const auto& [name, tensor] : {factor, addend}) {
    if (tensor) check.floats(name, *tensor).broadcasts(name, *tensor, x.shape());
  }
  if (options) check_options(check, *options);
  if (!check) return check.error();

  Call call(context, op, x.device());
  if (x.element_count() == 0) return call.run_nothing();
  if (!options) call.describe<graph::MultiplyAdd>(out, x, factor.tensor, addend.tensor);
  if (options && !factor.tensor) call.describe<graph::UnaryActivation>(out, x, options->kind);
  const Dims shape = x.rank() == 0 ? Dims{1} : x.shape();
  const auto rows = [&](const std::optional<TensorView>& tensor) {
    if (!tensor) return Rows{};
    // A value that all share is spread over one row, and not over all of them.
    if (tensor->element_count() > 1) return call.input(broadcast(*tensor, shape));
    const void* row = call.contiguous_input({tensor->data(), tensor->dtype(), {shape[-1]}, {0}, tensor->device()});
    return Rows::repeated(row, tensor->dtype(), x.element_count() / shape[-1], shape[-1]);
  };
  const std::optional<TensorView> both = factor.tensor ? interleaved(x, *factor.tensor) : std::nullopt;
  GateArgs args{call.output(broadcast(out, shape)), both ? call.input(*both) : rows(x), ActivationFn::kNone, {}};
  args.factor = both ? args.gate : rows(factor.tensor);
  args.addend = rows(addend.tensor);
  args.is_interleaved = both.has_value();
  if (options) set_options(args, *options);
  return call.run(args);
}

}  // namespace

Status activation(const Context& context, const TensorView& out, const TensorView& x, Activation kind) {
  return run(context, "activation", GluOptions{kind}, out, "x", x, {}, {});
}

Status glu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up,
           const GluOptions& options) {
  return run(context, "glu", options, out, "gate", gate, {"up", up}, {});
}

Status swiglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "swiglu", GluOptions{Activation::kSilu}, out, "gate", gate, {"up", up}, {});
}

Status geglu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "geglu", GluOptions{Activation::kGeluTanh}, out, "gate", gate, {"up", up}, {});
}

Status sigmoid_glu(const Context& context, const TensorView& out, const TensorView& gate, const TensorView& up) {
  return run(context, "sigmoid_glu", GluOptions{Activation::kSigmoid}, out, "gate", gate, {"up", up}, {});
}

Status multiply_add(const Context& context, const TensorView& out, const TensorView& x,
                    const std::optional<TensorView>& factor, const std::optional<TensorView>& addend) {
  return run(context, "multiply_add", std::nullopt, out, "x", x, {"factor", factor}, {"addend", addend});
}

}  // namespace ferrule
