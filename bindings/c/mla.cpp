#include "ferrule/mla.h"

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

ferrule_status ferrule_mla_write_cache(const ferrule_context* context, const ferrule_tensor* latent,
                                       const ferrule_tensor* k_rope, const ferrule_tensor* cache,
                                       const ferrule_tensor* cache_scale, const ferrule_tensor* slots) {
  return run_op("mla_write_cache", context, [&](const Context& in) {
    return mla_write_cache(in, FERRULE_VIEW(latent), FERRULE_VIEW(k_rope),
                           {FERRULE_VIEW(cache), FERRULE_OPTIONAL(cache_scale)}, FERRULE_VIEW(slots));
  });
}

ferrule_status ferrule_mla_gather_cache(const ferrule_context* context, const ferrule_tensor* out,
                                        const ferrule_tensor* cache, const ferrule_tensor* cache_scale,
                                        const ferrule_tensor* block_table, const ferrule_tensor* seq_lens) {
  return run_op("mla_gather_cache", context, [&](const Context& in) {
    return mla_gather_cache(in, FERRULE_VIEW(out), {FERRULE_VIEW(cache), FERRULE_OPTIONAL(cache_scale)},
                            {FERRULE_VIEW(block_table), FERRULE_VIEW(seq_lens)});
  });
}

int64_t ferrule_mla_plan_size(int64_t sequences) { return mla_plan_size(sequences); }

ferrule_status ferrule_mla_plan(const ferrule_context* context, const ferrule_tensor* plan,
                                const ferrule_tensor* seq_lens) {
  return run_op("mla_plan", context,
                [&](const Context& in) { return mla_plan(in, FERRULE_VIEW(plan), FERRULE_VIEW(seq_lens)); });
}

ferrule_status ferrule_mla_decode(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* lse,
                                  const ferrule_tensor* q, const ferrule_tensor* q_scale, const ferrule_tensor* cache,
                                  const ferrule_tensor* cache_scale, const ferrule_tensor* block_table,
                                  const ferrule_tensor* seq_lens, const ferrule_tensor* plan, float scale) {
  return run_op("mla_decode", context, [&](const Context& in) {
    return mla_decode(in, {FERRULE_VIEW(out), FERRULE_VIEW(lse)}, FERRULE_VIEW(q),
                      {FERRULE_VIEW(cache), FERRULE_OPTIONAL(cache_scale)},
                      {FERRULE_VIEW(block_table), FERRULE_VIEW(seq_lens)}, scale,
                      {FERRULE_OPTIONAL(q_scale), FERRULE_OPTIONAL(plan)});
  });
}

ferrule_status ferrule_mla_sparse(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* lse,
                                  const ferrule_tensor* q, const ferrule_tensor* q_scale, const ferrule_tensor* cache,
                                  const ferrule_tensor* cache_scale, const ferrule_tensor* slots, float scale) {
  return run_op("mla_sparse", context, [&](const Context& in) {
    return mla_sparse(in, {FERRULE_VIEW(out), FERRULE_VIEW(lse)}, FERRULE_VIEW(q),
                      {FERRULE_VIEW(cache), FERRULE_OPTIONAL(cache_scale)}, FERRULE_VIEW(slots), scale,
                      FERRULE_OPTIONAL(q_scale));
  });
}

ferrule_status ferrule_mla_indexer(const ferrule_context* context, const ferrule_tensor* slots, const ferrule_tensor* q,
                                   const ferrule_tensor* weights, const ferrule_tensor* cache,
                                   const ferrule_tensor* cache_scale, const ferrule_tensor* block_table,
                                   const ferrule_tensor* seq_lens) {
  return run_op("mla_indexer", context, [&](const Context& in) {
    return mla_indexer(in, FERRULE_VIEW(slots), FERRULE_VIEW(q), FERRULE_VIEW(weights),
                       {FERRULE_VIEW(cache), FERRULE_OPTIONAL(cache_scale)},
                       {FERRULE_VIEW(block_table), FERRULE_VIEW(seq_lens)});
  });
}

ferrule_status ferrule_mla_prefill(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* lse,
                                   const ferrule_tensor* q, const ferrule_tensor* k, const ferrule_tensor* v,
                                   const ferrule_tensor* cu_seqlens_q, const ferrule_tensor* cu_seqlens_k, float scale,
                                   bool causal) {
  return run_op("mla_prefill", context, [&](const Context& in) {
    return mla_prefill(in, {FERRULE_VIEW(out), FERRULE_VIEW(lse)}, FERRULE_VIEW(q), FERRULE_VIEW(k), FERRULE_VIEW(v),
                       FERRULE_VIEW(cu_seqlens_q), FERRULE_VIEW(cu_seqlens_k), scale, causal);
  });
}

ferrule_status ferrule_merge_attention(const ferrule_context* context, const ferrule_tensor* out,
                                       const ferrule_tensor* lse, const ferrule_tensor* out_a,
                                       const ferrule_tensor* lse_a, const ferrule_tensor* out_b,
                                       const ferrule_tensor* lse_b) {
  return run_op("merge_attention", context, [&](const Context& in) {
    return merge_attention(in, {FERRULE_VIEW(out), FERRULE_VIEW(lse)}, {FERRULE_VIEW(out_a), FERRULE_VIEW(lse_a)},
                           {FERRULE_VIEW(out_b), FERRULE_VIEW(lse_b)});
  });
}
