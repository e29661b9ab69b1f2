// Multi-head latent attention. `lse` is the natural log of a softmax's sum, in float32. A query that sees no key gives
// zeros and -inf.
#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/paged.h"

namespace ferrule {

/// Its pages are [pages, page size, L + R].
using LatentCache = CachePages;

/// [..., width] and [...]
struct Attended {
  TensorView out;
  TensorView lse;
};

/// Joins `latent` [T, L] and `k_rope` [T, R] in the cache, at `slots` [T]. A negative one is skipped.
FERRULE_API Status mla_write_cache(const Context& context, const TensorView& latent, const TensorView& k_rope,
                                   const LatentCache& cache, const TensorView& slots);

/// out [total, L + R] = the sequences' rows, end to end, and then zeros.
FERRULE_API Status mla_gather_cache(const Context& context, const TensorView& out, const LatentCache& cache,
                                    const PagedSequences& sequences);

constexpr std::int64_t mla_plan_size(std::int64_t sequences) { return sequences + 2; }

/// plan (int64, [mla_plan_size(B)]) = what a GPU needs to share out the sequences evenly. Its contents are private.
FERRULE_API Status mla_plan(const Context& context, const TensorView& plan, const TensorView& lengths);

struct MlaDecodeOptions {
  /// One float32, for FP8 queries and no others. Their results are bfloat16.
  std::optional<TensorView> q_scale = {};
  /// One for other lengths costs only time.
  std::optional<TensorView> plan = {};
};

/// Attention of q [B, Sq, H, L + R], with a cache row as the key and its first L channels as the value. The result is
/// [B, Sq, H, L]. Query i sees the keys up to length - Sq + i.
FERRULE_API Status mla_decode(const Context& context, const Attended& result, const TensorView& q,
                              const LatentCache& cache, const PagedSequences& sequences, float scale,
                              const MlaDecodeOptions& options = {});

/// Sparse attention of q [T, H, L + R]: each token sees the cache rows at its `slots` [T, k], but for negative ones.
/// The result is [T, H, L]. `q_scale` is as for `mla_decode`.
FERRULE_API Status mla_sparse(const Context& context, const Attended& result, const TensorView& q,
                              const LatentCache& cache, const TensorView& slots, float scale,
                              const std::optional<TensorView>& q_scale = {});

/// DeepSeek's indexer. With q [B, S, H, D] and `weights` [B, S, H], a row of `cache` [pages, page size, D] scores the
/// sum over the heads of weight * relu(q . row). `slots` (int32, [B, S, k]) = the slots of the best k keys that each
/// query sees, in the sequence's order, and then -1. Of a tie, the earlier key wins. Queries see what those of
/// `mla_decode` do.
FERRULE_API Status mla_indexer(const Context& context, const TensorView& slots, const TensorView& q,
                               const TensorView& weights, const CachePages& cache, const PagedSequences& sequences);

/// Attention of q [Tq, H, D] over k [Tk, H, D] and v [Tk, H, Dv]. Sequence i has the tokens from starts[i] to
/// starts[i + 1] of each, and a causal mask aligns their ends. Later queries are padding.
FERRULE_API Status mla_prefill(const Context& context, const Attended& result, const TensorView& q, const TensorView& k,
                               const TensorView& v, const TensorView& q_starts, const TensorView& k_starts, float scale,
                               bool causal = true);

/// The attention over the keys of both parts. One with an infinite `lse` is empty. The result may be a part.
FERRULE_API Status merge_attention(const Context& context, const Attended& result, const Attended& a,
                                   const Attended& b);

}  // namespace ferrule
