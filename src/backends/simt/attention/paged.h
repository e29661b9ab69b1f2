// Paged grouped-query attention as blocks of queries, so that it shares latent attention's tile scheduler and kernels.
// The rows of q and of the results are put in the order of sequence, key head, token and head. So the queries that
// share a key head are adjacent, and drafts read the cache once.
#pragma once

#include "backends/simt/attention/tanh.h"
#include "kernel/args.h"

namespace ferrule::simt {

struct PagedFlashArgs : FlashArgs, PagedHeads {
  static constexpr bool kKeysHoldValues = false;
  static constexpr bool kHasOptions = true;

  const int64_t* plan;
  const uint8_t* sinks;  // Or null.
  DType sinks_dtype;
  int queries;
  int group;
  int window;
  float softcap;

  FERRULE_HOST_INLINE int sequence_rows() const { return queries * heads; }
  FERRULE_HOST_INLINE int head_rows() const { return queries * group; }
  FERRULE_HOST_INLINE DType key_dtype() const { return keys.cache.dtype; }
  FERRULE_INLINE float value_scale() const { return scale_or_one(values.scale); }
  FERRULE_INLINE float score_scale() const { return scale * kLog2E * scale_or_one(keys.cache.scale); }

  int block_count(int most_rows) const { return heads / group * ceil_div(head_rows(), most_rows); }
  FERRULE_INLINE int first_row(int block, int most_rows) const {
    const int head_blocks = ceil_div(head_rows(), most_rows);
    return block / head_blocks * head_rows() + block % head_blocks * most_rows;
  }

  FERRULE_INLINE KeyRange seen_keys(int64_t sequence) const {
    const int length = keys.length(sequence);
    return {max_of(length - queries + 1 - window, 0), length};
  }

  FERRULE_INLINE QueryBlock block(int64_t sequence, int first, int most_rows) const {
    const KeyRange seen = seen_keys(sequence);
    const int skipped = first % head_rows();
    return {sequence * sequence_rows() + first,
            1,
            sequence,
            min_of(most_rows, head_rows() - skipped),
            seen,
            seen.end - queries + 1 + skipped / group,
            skipped % group,
            group,
            !keys.fits(sequence),
            -1,
            first / head_rows()};
  }

  /// The first key that a row of the block sees.
  FERRULE_INLINE int begin_of(const QueryBlock& block, int index) const { return block.diagonal_of(index) - window; }

  /// Those of the block's keys that any of its rows sees.
  FERRULE_INLINE KeyRange keys_in_sight(const QueryBlock& block) const {
    const int begin = max_of(block.keys.begin, begin_of(block, 0));
    return {begin, max_of(block.end_of(block.rows - 1), begin)};
  }

  FERRULE_INLINE const uint8_t* key(const QueryBlock& block, int index) const {
    return PagedHeads::key(keys.page(block.source, keys.column(index)), block.key_head, index);
  }
  FERRULE_INLINE const uint8_t* value(const QueryBlock& block, int index) const {
    return PagedHeads::value(keys.page(block.source, keys.column(index)), block.key_head, index);
  }

  /// Scores are exponents of 2.
  template <class Simt>
  FERRULE_INLINE float capped(const Simt& simt, float score) const {
    return softcap == 0 ? score : tanh_of(simt, score * simt.reciprocal(softcap * kLog2E)) * softcap * kLog2E;
  }

  /// The share of a row's softmax that its sink leaves to the keys.
  template <class Simt>
  FERRULE_INLINE float share_beside_sink(const Simt& simt, int64_t row, float row_lse) const {
    if (sinks == nullptr || row_lse == no_score()) return 1;
    const int within = static_cast<int>(row) % sequence_rows();
    const float sink = load_float(sinks, sinks_dtype, within / head_rows() * group + within % group);
    return 1 / (1 + simt.exp2((sink - row_lse) * kLog2E));
  }
};

/// The arguments as the flash kernels take them.
template <class Args>
Args flash_view(const Args& args) {
  return args;
}

inline PagedFlashArgs flash_view(const PagedAttentionArgs& args) {
  const int64_t heads = args.key_heads * args.group;
  const auto by_key_head = [&](const Rows& rows) {
    const auto pitch = [&](int64_t step) { return step < rows.count ? rows.row(step) - rows.data : 0; };
    return Rows{rows.data,
                rows.count,
                rows.width,
                {pitch(1), pitch(heads), pitch(args.group), pitch(args.sequence_tokens * heads)},
                {Divisor::of(args.group), Divisor::of(args.sequence_tokens), Divisor::of(args.key_heads)},
                Rows::kMaxLevels,
                rows.dtype};
  };
  return {{by_key_head(args.out), args.lse, by_key_head(args.q), args.scale, static_cast<int>(heads)},
          args.cache,
          args.plan,
          args.sinks.data,
          args.sinks.dtype,
          static_cast<int>(args.sequence_tokens),
          static_cast<int>(args.group),
          args.window,
          args.softcap};
}

template <class Args>
using FlashView = std::remove_cvref_t<decltype(flash_view(std::declval<Args>()))>;

/// A row's score for a key, as an exponent of 2. The key must be before the row's end.
template <class Simt, class Args>
FERRULE_INLINE float flash_score([[maybe_unused]] const Simt& simt, const Args& args,
                                 [[maybe_unused]] const QueryBlock& block, [[maybe_unused]] int index,
                                 [[maybe_unused]] int key, float product) {
  const float score = product * args.score_scale();
  if constexpr (Args::kHasOptions) {
    return key < args.begin_of(block, index) ? no_score() : args.capped(simt, score);
  } else {
    return score;
  }
}

}  // namespace ferrule::simt
