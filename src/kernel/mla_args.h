// The arguments of latent attention. Decode and prefill describe their work alike, as blocks of queries.
#pragma once

#include "kernel/attention_args.h"
#include "kernel/paged_cache.h"
#include "kernel/sigmoid.h"
#include "kernel/token_runs.h"

namespace ferrule {

/// Queries that share their keys and values.
struct QueryBlock {
  int64_t first_row;  // Of q and the results.
  int64_t row_step;
  int64_t source;  // Where the arguments find the keys.
  int rows;
  KeyRange keys;
  int diagonal;  // The end of the keys that the first token sees. Each later token sees one more.
  int first_head;
  int token_rows;
  bool is_bad;    // It reads through an index that is past its table, and gives NaN.
  int slot = -1;  // For its results, if they are only a part.
  int key_head = 0;

  FERRULE_INLINE int64_t row(int index) const { return first_row + index * row_step; }
  FERRULE_INLINE int diagonal_of(int index) const { return diagonal + (first_head + index) / token_rows; }
  FERRULE_INLINE int end_of(int index) const { return min_of(keys.end, diagonal_of(index)); }
};

/// From a softmax's largest score, as an exponent of 2, and its sum of powers.
struct SoftmaxEnd {
  float factor;
  float lse;

  static FERRULE_INLINE SoftmaxEnd of(float largest, float total, float log2_total, bool is_bad) {
    if (is_bad) return {quiet_nan(), quiet_nan()};
    return total == 0 ? SoftmaxEnd{0.0F, no_score()} : SoftmaxEnd{1 / total, (largest + log2_total) / kLog2E};
  }
};

struct FlashArgs {
  /// Kernels keep a row on the stack or in shared memory.
  static constexpr int kMaxWidth = 1280;
  /// Whether there may be a window, a cap on the scores, and sinks.
  static constexpr bool kHasOptions = false;

  Rows out;  // A row for each token and head.
  Rows lse;
  Rows q;
  float scale;
  int heads;
};

struct MlaDecodeArgs : FlashArgs {
  static constexpr bool kKeysHoldValues = true;

  PagedKeys keys;
  const float* q_scale;
  const int64_t* plan;
  int queries;

  FERRULE_HOST_INLINE int sequence_rows() const { return queries * heads; }
  FERRULE_HOST_INLINE DType key_dtype() const { return keys.cache.dtype; }
  FERRULE_INLINE float value_scale() const { return scale_or_one(keys.cache.scale); }
  /// The factor from dot products to exponents of 2.
  FERRULE_INLINE float score_scale() const { return scale * kLog2E * scale_or_one(q_scale) * value_scale(); }

  /// The blocks of a sequence's queries, and the first row of each.
  int block_count(int most_rows) const { return ceil_div(sequence_rows(), most_rows); }
  static FERRULE_INLINE int first_row(int block, int most_rows) { return block * most_rows; }
  /// The keys that any of those queries sees.
  FERRULE_INLINE KeyRange seen_keys(int64_t sequence) const { return {0, keys.length(sequence)}; }

  FERRULE_INLINE QueryBlock block(int64_t sequence, int first, int most_rows) const {
    const int length = keys.length(sequence);
    return {sequence * sequence_rows() + first,
            1,
            sequence,
            min_of(most_rows, sequence_rows() - first),
            {0, length},
            length - queries + 1 + first / heads,
            first % heads,
            heads,
            !keys.fits(sequence)};
  }

  FERRULE_INLINE const uint8_t* key(const QueryBlock& block, int index) const { return keys.row(block.source, index); }
  FERRULE_INLINE const uint8_t* value(const QueryBlock& block, int index) const { return key(block, index); }
};

struct MlaPrefillArgs : FlashArgs {
  static constexpr bool kKeysHoldValues = false;

  Rows k;
  Rows v;
  TokenRuns queries;  // Their padding has no keys.
  TokenRuns keys;
  bool causal;

  FERRULE_HOST_INLINE DType key_dtype() const { return q.dtype; }
  static FERRULE_INLINE float value_scale() { return 1; }
  FERRULE_INLINE float score_scale() const { return scale * kLog2E; }

  /// It has no rows if `first` is past the sequence's end.
  FERRULE_INLINE QueryBlock block(int64_t sequence, int head, int first, int most_rows) const {
    const int count = queries.start(sequence + 1) - queries.start(sequence);
    const int rows = max_of(min_of(most_rows, count - first), 0);
    const bool is_padding = sequence == queries.count;
    const bool has_keys = !is_padding && queries.is_run(sequence) && keys.is_run(sequence);
    const int64_t first_key = has_keys ? keys.starts[sequence] : 0;
    const int length = has_keys ? static_cast<int>(keys.starts[sequence + 1] - first_key) : 0;
    const int diagonal = causal ? length - count + 1 + first : length;
    return {(int64_t{queries.start(sequence)} + first) * heads + head,
            heads,
            first_key * heads + head,
            rows,
            {0, max_of(min_of(length, diagonal + rows - 1), 0)},
            diagonal,
            0,
            1,
            !is_padding && !has_keys};
  }

  FERRULE_INLINE const uint8_t* key(const QueryBlock& block, int64_t index) const {
    return k.row(block.source + index * heads);
  }
  FERRULE_INLINE const uint8_t* value(const QueryBlock& block, int64_t index) const {
    return v.row(block.source + index * heads);
  }
};

struct MergeArgs {
  struct Part {
    Rows out;
    Rows lse;

    /// -inf for an empty one.
    FERRULE_INLINE float lse_of(int64_t row) const {
      const float value = *lse.row<float>(row);
      return magnitude_bits(value) == 0x7f800000U ? no_score() : value;
    }
  };

  Part result;
  Part parts[2];
};

}  // namespace ferrule
