#include "boundary.h"
#include "ferrule/fp8.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

Fp8Options fp8_options(const ferrule_fp8_options* options) {
  const auto& [per, group_size, scale_ub] = given("options", options);
  Fp8Options result{member("per", per, ScalePer::kGiven)};
  if (per == FERRULE_PER_GROUP) result.group_size = group_size;
  if (scale_ub != nullptr) result.scale_ub = FERRULE_VIEW(scale_ub);
  return result;
}

}  // namespace

ferrule_status ferrule_rms_norm(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                const ferrule_tensor* weight, float eps, float weight_offset) {
  return run_op("rms_norm", context, [&](const Context& in) {
    return rms_norm(in, FERRULE_VIEW(out), FERRULE_VIEW(x), FERRULE_OPTIONAL(weight), {eps, weight_offset});
  });
}

ferrule_status ferrule_add_rms_norm(const ferrule_context* context, const ferrule_tensor* out,
                                    const ferrule_tensor* total, const ferrule_tensor* x,
                                    const ferrule_tensor* residual, const ferrule_tensor* weight, float eps,
                                    float weight_offset) {
  return run_op("add_rms_norm", context, [&](const Context& in) {
    return add_rms_norm(in, FERRULE_VIEW(out), FERRULE_VIEW(total), FERRULE_VIEW(x), FERRULE_VIEW(residual),
                        FERRULE_OPTIONAL(weight), {eps, weight_offset});
  });
}

ferrule_status ferrule_add_rms_norm_(const ferrule_context* context, const ferrule_tensor* x,
                                     const ferrule_tensor* residual, const ferrule_tensor* weight, float eps,
                                     float weight_offset) {
  return run_op("add_rms_norm_", context, [&](const Context& in) {
    return add_rms_norm_(in, FERRULE_VIEW(x), FERRULE_VIEW(residual), FERRULE_OPTIONAL(weight), {eps, weight_offset});
  });
}

ferrule_status ferrule_gated_rms_norm(const ferrule_context* context, const ferrule_tensor* out,
                                      const ferrule_tensor* x, const ferrule_tensor* gate, const ferrule_tensor* weight,
                                      float eps, int32_t activation, bool norm_before_gate, int64_t group_size,
                                      int32_t route) {
  return run_op("gated_rms_norm", context, [&](const Context& in) {
    const GatedNormOptions options{eps, member("activation", activation, Activation::kSigmoid), norm_before_gate,
                                   unless_zero(group_size), member("route", route, Route::kSplit)};
    return gated_rms_norm(in, FERRULE_VIEW(out), FERRULE_VIEW(x), FERRULE_OPTIONAL(gate), FERRULE_OPTIONAL(weight),
                          options);
  });
}

ferrule_status ferrule_layer_norm(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                  const ferrule_tensor* weight, const ferrule_tensor* bias, float eps,
                                  float weight_offset) {
  return run_op("layer_norm", context, [&](const Context& in) {
    return layer_norm(in, FERRULE_VIEW(out), FERRULE_VIEW(x), FERRULE_OPTIONAL(weight), FERRULE_OPTIONAL(bias),
                      {eps, weight_offset});
  });
}

ferrule_status ferrule_quantize_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                    const ferrule_tensor* scale, const ferrule_tensor* x,
                                    const ferrule_fp8_options* options) {
  return run_op("quantize_fp8", context, [&](const Context& in) {
    return quantize_fp8(in, FERRULE_VIEW(q), FERRULE_VIEW(scale), FERRULE_VIEW(x), fp8_options(options));
  });
}

ferrule_status ferrule_rms_norm_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                    const ferrule_tensor* scale, const ferrule_tensor* x, const ferrule_tensor* gate,
                                    const ferrule_tensor* weight, float eps, float weight_offset,
                                    const ferrule_fp8_options* options) {
  return run_op("rms_norm_fp8", context, [&](const Context& in) {
    return rms_norm_fp8(in, FERRULE_VIEW(q), FERRULE_VIEW(scale), FERRULE_VIEW(x), FERRULE_OPTIONAL(gate),
                        FERRULE_OPTIONAL(weight), {eps, weight_offset}, fp8_options(options));
  });
}

ferrule_status ferrule_add_rms_norm_fp8_(const ferrule_context* context, const ferrule_tensor* q,
                                         const ferrule_tensor* scale, const ferrule_tensor* x,
                                         const ferrule_tensor* residual, const ferrule_tensor* weight, float eps,
                                         float weight_offset, const ferrule_fp8_options* options) {
  return run_op("add_rms_norm_fp8_", context, [&](const Context& in) {
    return add_rms_norm_fp8_(in, FERRULE_VIEW(q), FERRULE_VIEW(scale), FERRULE_VIEW(x), FERRULE_VIEW(residual),
                             FERRULE_OPTIONAL(weight), {eps, weight_offset}, fp8_options(options));
  });
}

ferrule_status ferrule_concat_quantize_fp8(const ferrule_context* context, const ferrule_tensor* q,
                                           const ferrule_tensor* q_nope, const ferrule_tensor* q_rope,
                                           const ferrule_tensor* scale) {
  return run_op("concat_quantize_fp8", context, [&](const Context& in) {
    return concat_quantize_fp8(in, FERRULE_VIEW(q), FERRULE_VIEW(q_nope), FERRULE_VIEW(q_rope), FERRULE_VIEW(scale));
  });
}
