#include "boundary.h"
#include "ferrule/elementwise.h"
#include "ferrule/linear.h"
#include "ferrule/moe.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

RouteOptions route_options(const ferrule_route_options* options) {
  if (options == nullptr) return {};
  const auto& [normalize, sigmoid, bias, groups, top_groups, scale] = *options;
  return {normalize,
          sigmoid,
          FERRULE_OPTIONAL(bias),
          unless_zero(groups).value_or(1),
          unless_zero(top_groups).value_or(1),
          unless_zero(scale).value_or(1)};
}

}  // namespace

ferrule_status ferrule_linear(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                              const ferrule_tensor* weight, const ferrule_tensor* bias) {
  return run_op("linear", context, [&](const Context& in) {
    return linear(in, FERRULE_VIEW(out), FERRULE_VIEW(x), FERRULE_VIEW(weight), FERRULE_OPTIONAL(bias));
  });
}

ferrule_status ferrule_activation(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                  int32_t kind) {
  return run_op("activation", context, [&](const Context& in) {
    return activation(in, FERRULE_VIEW(out), FERRULE_VIEW(x), member("kind", kind, Activation::kTanh));
  });
}

ferrule_status ferrule_glu(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* gate,
                           const ferrule_tensor* up, int32_t kind, float alpha, float limit, float up_offset) {
  return run_op("glu", context, [&](const Context& in) {
    return glu(
        in, FERRULE_VIEW(out), FERRULE_VIEW(gate), FERRULE_VIEW(up),
        {member("kind", kind, Activation::kTanh), unless_zero(alpha).value_or(1), unless_zero(limit), up_offset});
  });
}

ferrule_status ferrule_swiglu(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* gate,
                              const ferrule_tensor* up) {
  return run_op("swiglu", context,
                [&](const Context& in) { return swiglu(in, FERRULE_VIEW(out), FERRULE_VIEW(gate), FERRULE_VIEW(up)); });
}

ferrule_status ferrule_geglu(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* gate,
                             const ferrule_tensor* up) {
  return run_op("geglu", context,
                [&](const Context& in) { return geglu(in, FERRULE_VIEW(out), FERRULE_VIEW(gate), FERRULE_VIEW(up)); });
}

ferrule_status ferrule_sigmoid_glu(const ferrule_context* context, const ferrule_tensor* out,
                                   const ferrule_tensor* gate, const ferrule_tensor* up) {
  return run_op("sigmoid_glu", context, [&](const Context& in) {
    return sigmoid_glu(in, FERRULE_VIEW(out), FERRULE_VIEW(gate), FERRULE_VIEW(up));
  });
}

ferrule_status ferrule_multiply_add(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                    const ferrule_tensor* factor, const ferrule_tensor* addend) {
  return run_op("multiply_add", context, [&](const Context& in) {
    return multiply_add(in, FERRULE_VIEW(out), FERRULE_VIEW(x), FERRULE_OPTIONAL(factor), FERRULE_OPTIONAL(addend));
  });
}

ferrule_status ferrule_moe_route(const ferrule_context* context, const ferrule_tensor* weights,
                                 const ferrule_tensor* ids, const ferrule_tensor* logits,
                                 const ferrule_route_options* options) {
  return run_op("moe_route", context, [&](const Context& in) {
    return moe_route(in, FERRULE_VIEW(weights), FERRULE_VIEW(ids), FERRULE_VIEW(logits), route_options(options));
  });
}

ferrule_status ferrule_moe_combine(const ferrule_context* context, const ferrule_tensor* out,
                                   const ferrule_tensor* results, const ferrule_tensor* weights) {
  return run_op("moe_combine", context, [&](const Context& in) {
    return moe_combine(in, FERRULE_VIEW(out), FERRULE_VIEW(results), FERRULE_VIEW(weights));
  });
}
