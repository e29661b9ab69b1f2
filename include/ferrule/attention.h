#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/paged.h"

namespace ferrule {

/// Which two channels turn by angle i.
enum class RopePairs : std::uint8_t {
  kHalves,            // i and i + R / 2.
  kAdjacent,          // 2 i and 2 i + 1.
  kAdjacentToHalves,  // The latter in the input, and the former in the result, as in DeepSeek V3.
};

/// [B or 1, S, R], with each angle in both halves, as Transformers has them. Channels from R on are copied.
struct Angles {
  TensorView cos;
  TensorView sin;
  RopePairs pairs = RopePairs::kHalves;
};

/// [B, key heads, capacity, D] each.
struct KeyValues {
  TensorView keys;
  TensorView values;
};

/// The rotary embedding of q [B, S, heads, D] and k [B, S, key heads, D]. An output may be its input.
FERRULE_API Status rope(const Context& context, const TensorView& q_out, const TensorView& k_out, const TensorView& q,
                        const TensorView& k, const Angles& angles);

/// As `rope`, but the turned k and the plain v go to their sequence's cache, at `slots` [B, S]. A negative one is
/// skipped.
FERRULE_API Status rope_write_cache(const Context& context, const TensorView& q_out, const TensorView& q,
                                    const TensorView& k, const TensorView& v, const Angles& angles,
                                    const KeyValues& cache, const TensorView& slots);

struct CosSinOptions {
  /// For M-RoPE, [R / 2] indices: the axis of the positions that each frequency follows.
  std::optional<TensorView> axes = {};
  float scale = 1;
};

/// `cos` and `sin` [B, S, R] as `rope` takes them, times `scale`, from `positions` [B, S], or [A, B, S] with `axes`.
/// An angle is the fp32 product of a position and its one of `inv_freq` [R / 2], as in Transformers.
FERRULE_API Status rope_cos_sin(const Context& context, const TensorView& cos, const TensorView& sin,
                                const TensorView& positions, const TensorView& inv_freq,
                                const CosSinOptions& options = {});

struct AttentionOptions {
  /// By default 1 / sqrt(D).
  std::optional<float> scale = {};
  /// Query i of S sees the keys up to length - S + i.
  bool causal = true;
  /// And of those only the last so many.
  std::optional<std::int64_t> window = {};
  /// Scores become softcap * tanh(score / softcap).
  std::optional<float> softcap = {};
  /// bool [B or 1, S or 1, capacity]: a key is seen only where this is true, too.
  std::optional<TensorView> mask = {};
  /// [heads]: one more logit in each head's softmax, with no value. It is neither scaled nor capped.
  std::optional<TensorView> sinks = {};
};

/// Grouped-query attention of q [B, S, heads, D] over the first `lengths` [B] keys of each sequence, by default all.
/// A query that sees no key gives zeros.
FERRULE_API Status attention(const Context& context, const TensorView& out, const TensorView& q, const KeyValues& cache,
                             const std::optional<TensorView>& lengths, const AttentionOptions& options = {});

/// Pages of one dtype, each [pages, page size, key heads, D].
struct PagedKeyValues {
  CachePages keys;
  CachePages values;
};

/// Writes k and v [T, key heads, D] at `slots` [T]. A negative one is skipped.
FERRULE_API Status paged_write_cache(const Context& context, const TensorView& k, const TensorView& v,
                                     const PagedKeyValues& cache, const TensorView& slots);

/// `attention` over paged caches. It is causal, and takes no mask. Pages that lie wholly before the window are not
/// read.
FERRULE_API Status paged_attention(const Context& context, const TensorView& out, const TensorView& q,
                                   const PagedKeyValues& cache, const PagedSequences& sequences,
                                   const AttentionOptions& options = {});

}  // namespace ferrule
