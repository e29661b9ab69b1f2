#include "ferrule/deltanet.h"

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

PooledSequences sequences_of(const ferrule_sequences* sequences) {
  const auto& [cu_seqlens, slots, has_pad_slot, pad_slot, has_initial_state, num_accepted] =
      given("sequences", sequences);
  return {FERRULE_VIEW(cu_seqlens), FERRULE_OPTIONAL(slots), has_pad_slot ? pad_slot : -1,
          FERRULE_OPTIONAL(has_initial_state), FERRULE_OPTIONAL(num_accepted)};
}

}  // namespace

ferrule_status ferrule_causal_conv1d(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                     int32_t parts, const ferrule_tensor* weight, const ferrule_tensor* bias,
                                     const ferrule_tensor* state, const ferrule_sequences* sequences,
                                     int32_t activation) {
  return run_op("causal_conv1d", context, [&](const Context& in) {
    std::array<TensorView, 3> views;
    require(parts >= 1 && parts <= std::ssize(views), "x must have 1 to ", views.size(), " parts, got ", parts);
    for (int part = 0; part < parts; ++part) views[part] = view("x", &given("x", x) + part);
    ConvOptions options{FERRULE_OPTIONAL(bias), std::nullopt};
    if (activation != FERRULE_NO_ACTIVATION)
      options.activation = member("activation", activation, Activation::kSigmoid);
    return causal_conv1d(in, FERRULE_VIEW(out), std::span(views).first(parts), FERRULE_VIEW(weight),
                         FERRULE_VIEW(state), sequences_of(sequences), options);
  });
}

ferrule_status ferrule_gated_delta_rule(const ferrule_context* context, const ferrule_tensor* out,
                                        const ferrule_tensor* q, const ferrule_tensor* k, const ferrule_tensor* v,
                                        const ferrule_tensor* g, const ferrule_tensor* beta,
                                        const ferrule_tensor* a_log, const ferrule_tensor* dt_bias,
                                        const ferrule_tensor* state, const ferrule_sequences* sequences, float scale,
                                        bool l2norm) {
  return run_op("gated_delta_rule", context, [&](const Context& in) {
    return gated_delta_rule(in, FERRULE_VIEW(out),
                            {FERRULE_VIEW(q), FERRULE_VIEW(k), FERRULE_VIEW(v), FERRULE_VIEW(g), FERRULE_VIEW(beta)},
                            FERRULE_VIEW(state), sequences_of(sequences),
                            {scale, l2norm, FERRULE_OPTIONAL(a_log), FERRULE_OPTIONAL(dt_bias)});
  });
}
