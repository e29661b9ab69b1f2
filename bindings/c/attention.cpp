#include "ferrule/attention.h"

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

Angles angles_of(const ferrule_tensor* cosines, const ferrule_tensor* sines, int32_t pairs) {
  return {FERRULE_VIEW(cosines), FERRULE_VIEW(sines), member("pairs", pairs, RopePairs::kAdjacentToHalves)};
}

PagedKeyValues caches_of(const ferrule_tensor* keys, const ferrule_tensor* key_scale, const ferrule_tensor* values,
                         const ferrule_tensor* value_scale) {
  return {{FERRULE_VIEW(keys), FERRULE_OPTIONAL(key_scale)}, {FERRULE_VIEW(values), FERRULE_OPTIONAL(value_scale)}};
}

}  // namespace

ferrule_status ferrule_rope(const ferrule_context* context, const ferrule_tensor* q_out, const ferrule_tensor* k_out,
                            const ferrule_tensor* q, const ferrule_tensor* k, const ferrule_tensor* cosines,
                            const ferrule_tensor* sines, int32_t pairs) {
  return run_op("rope", context, [&](const Context& in) {
    return rope(in, FERRULE_VIEW(q_out), FERRULE_VIEW(k_out), FERRULE_VIEW(q), FERRULE_VIEW(k),
                angles_of(cosines, sines, pairs));
  });
}

ferrule_status ferrule_rope_write_cache(const ferrule_context* context, const ferrule_tensor* q_out,
                                        const ferrule_tensor* q, const ferrule_tensor* k, const ferrule_tensor* v,
                                        const ferrule_tensor* cosines, const ferrule_tensor* sines, int32_t pairs,
                                        const ferrule_tensor* keys, const ferrule_tensor* values,
                                        const ferrule_tensor* slots) {
  return run_op("rope_write_cache", context, [&](const Context& in) {
    return rope_write_cache(in, FERRULE_VIEW(q_out), FERRULE_VIEW(q), FERRULE_VIEW(k), FERRULE_VIEW(v),
                            angles_of(cosines, sines, pairs), {FERRULE_VIEW(keys), FERRULE_VIEW(values)},
                            FERRULE_VIEW(slots));
  });
}

ferrule_status ferrule_rope_cos_sin(const ferrule_context* context, const ferrule_tensor* cosines,
                                    const ferrule_tensor* sines, const ferrule_tensor* positions,
                                    const ferrule_tensor* inv_freq, const ferrule_tensor* axes, float scale) {
  return run_op("rope_cos_sin", context, [&](const Context& in) {
    return rope_cos_sin(in, FERRULE_VIEW(cosines), FERRULE_VIEW(sines), FERRULE_VIEW(positions), FERRULE_VIEW(inv_freq),
                        {FERRULE_OPTIONAL(axes), scale});
  });
}

ferrule_status ferrule_attention(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* q,
                                 const ferrule_tensor* keys, const ferrule_tensor* values,
                                 const ferrule_tensor* lengths, const ferrule_tensor* mask, float scale, bool causal,
                                 int64_t window, float softcap) {
  return ferrule_attention_with_sinks(context, out, q, keys, values, lengths, mask, scale, causal, window, softcap,
                                      nullptr);
}

ferrule_status ferrule_attention_with_sinks(const ferrule_context* context, const ferrule_tensor* out,
                                            const ferrule_tensor* q, const ferrule_tensor* keys,
                                            const ferrule_tensor* values, const ferrule_tensor* lengths,
                                            const ferrule_tensor* mask, float scale, bool causal, int64_t window,
                                            float softcap, const ferrule_tensor* sinks) {
  return run_op("attention", context, [&](const Context& in) {
    return attention(
        in, FERRULE_VIEW(out), FERRULE_VIEW(q), {FERRULE_VIEW(keys), FERRULE_VIEW(values)}, FERRULE_OPTIONAL(lengths),
        {scale, causal, unless_zero(window), unless_zero(softcap), FERRULE_OPTIONAL(mask), FERRULE_OPTIONAL(sinks)});
  });
}

ferrule_status ferrule_paged_write_cache(const ferrule_context* context, const ferrule_tensor* k,
                                         const ferrule_tensor* v, const ferrule_tensor* keys,
                                         const ferrule_tensor* key_scale, const ferrule_tensor* values,
                                         const ferrule_tensor* value_scale, const ferrule_tensor* slots) {
  return run_op("paged_write_cache", context, [&](const Context& in) {
    return paged_write_cache(in, FERRULE_VIEW(k), FERRULE_VIEW(v), caches_of(keys, key_scale, values, value_scale),
                             FERRULE_VIEW(slots));
  });
}

ferrule_status ferrule_paged_attention(const ferrule_context* context, const ferrule_tensor* out,
                                       const ferrule_tensor* q, const ferrule_tensor* keys,
                                       const ferrule_tensor* key_scale, const ferrule_tensor* values,
                                       const ferrule_tensor* value_scale, const ferrule_tensor* block_table,
                                       const ferrule_tensor* seq_lens, float scale, int64_t window, float softcap,
                                       const ferrule_tensor* sinks) {
  return run_op("paged_attention", context, [&](const Context& in) {
    return paged_attention(in, FERRULE_VIEW(out), FERRULE_VIEW(q), caches_of(keys, key_scale, values, value_scale),
                           {FERRULE_VIEW(block_table), FERRULE_VIEW(seq_lens)},
                           {scale, true, unless_zero(window), unless_zero(softcap), {}, FERRULE_OPTIONAL(sinks)});
  });
}
