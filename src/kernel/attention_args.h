// The arguments of the rotary and attention kernels. Tokens are counted through all sequences.
#pragma once

#include "base/float16.h"
#include "kernel/rows.h"

namespace ferrule {

struct RopeArgs {
  Rows q_out;  // A row for each token and head.
  Rows q;
  Rows k_out;  // With slots, a row for each sequence, key head and slot.
  Rows k;
  Rows cos;  // A row for each token.
  Rows sin;
  int64_t heads;
  int64_t key_heads;
  int64_t sequence_tokens;
  bool reads_adjacent;
  bool writes_adjacent;
  Rows v_out = {};
  Rows v = {};
  Indices slots = {};
  int64_t capacity = 0;

  struct Head {
    const uint8_t* from;
    uint8_t* to;      // Null if it has no slot.
    int64_t rotated;  // The channels that RoPE rotates.
  };

  /// Those of q, k and v.
  FERRULE_HOST_INLINE int64_t token_heads() const { return heads + (v.exists() ? 2 : 1) * key_heads; }

  FERRULE_INLINE Head head(int64_t token, int64_t index) const {
    if (index < heads) return {q.row(token * heads + index), q_out.row(token * heads + index), cos.width};
    const bool is_key = index < heads + key_heads;
    index -= is_key ? heads : heads + key_heads;
    const int64_t row = token * key_heads + index;
    if (!v.exists()) return {k.row(row), k_out.row(row), cos.width};
    const int64_t slot = slots[token];
    const int64_t place = (divide(token, sequence_tokens) * key_heads + index) * capacity + slot;
    uint8_t* to = slot < 0 || slot >= capacity ? nullptr : (is_key ? k_out : v_out).row(place);
    return {(is_key ? k : v).row(row), to, is_key ? cos.width : 0};
  }
};

struct CosSinArgs {
  Rows cos;  // A row for each token.
  Rows sin;
  Rows inv_freq;      // One row.
  Indices positions;  // For each axis and token.
  Indices axes;       // For each frequency, or none.
  int64_t axis_count;
  float scale;

  /// NaN if the frequency's axis does not exist.
  FERRULE_INLINE float position(int64_t token, int64_t frequency) const {
    const int64_t axis = axes.data == nullptr ? 0 : axes[frequency];
    return axis >= 0 && axis < axis_count ? static_cast<float>(positions[axis * cos.count + token]) : quiet_nan();
  }
};

struct KeyRange {
  int begin;
  int end;
};

struct AttentionArgs {
  /// Kernels keep a head in registers or on the stack.
  static constexpr int kMaxHeadSize = 512;
  static constexpr int kMaxCapacity = 1 << 30;

  Rows out;  // A row for each token and head.
  Rows q;
  Rows keys;  // A row for each sequence, key head and slot.
  Rows values;
  Rows mask;  // A row for each token, or none.
  Indices lengths;
  int64_t tokens;
  int64_t sequence_tokens;
  int64_t key_heads;
  int64_t group;  // The heads that share a key head.
  int capacity;
  int window;  // `kMaxCapacity` if there is none.
  bool causal;
  float scale;
  float softcap;    // Or 0.
  Rows sinks = {};  // One row, with a logit for each head, or none.

  /// Up to this many tokens of a sequence get the bits that each would get alone, if the call is batch-invariant.
  static constexpr int kFewTokens = 8;

  /// The tokens that a kernel counts on when it divides the keys among its workers.
  int64_t planned_tokens(bool is_batch_invariant) const {
    if (!is_batch_invariant) return tokens;
    return sequence_tokens <= kFewTokens ? 1 : sequence_tokens;
  }

  /// The sink's logit for a row of `out`.
  FERRULE_INLINE float sink(int64_t row) const {
    return load_float(sinks.data, sinks.dtype, row - divide(row, sinks.width) * sinks.width);
  }

  FERRULE_INLINE int64_t length(int64_t sequence) const {
    return lengths.data == nullptr ? capacity : lengths[sequence];
  }
  FERRULE_INLINE bool fits(int64_t sequence) const { return length(sequence) >= 0 && length(sequence) <= capacity; }

  /// The keys that a token sees, but for the mask.
  FERRULE_INLINE KeyRange visible(int64_t token) const {
    const int64_t sequence = divide(token, sequence_tokens);
    if (!fits(sequence)) return {0, 0};
    const int64_t later = causal ? (sequence + 1) * sequence_tokens - 1 - token : 0;
    const auto end = static_cast<int>(max_of<int64_t>(length(sequence) - later, 0));
    return {max_of(end - window, 0), end};
  }

  /// The first slot of a token's key head. The others follow at `rows.pitches[0]`.
  FERRULE_INLINE const uint8_t* first_slot(const Rows& rows, int64_t token, int64_t key_head) const {
    return rows.row((divide(token, sequence_tokens) * key_heads + key_head) * capacity);
  }

  FERRULE_INLINE int64_t first_row(int64_t token, int64_t key_head) const {
    return (token * key_heads + key_head) * group;
  }
};

FERRULE_INLINE float no_score() { return minus_infinity(); }

/// What is taken off the scores before their powers. With no score yet, that must not be infinite.
FERRULE_INLINE float score_base(float largest) { return largest == no_score() ? 0.0F : largest; }

/// With few queries, several workers share the keys of each. The parts depend on the keys seen and not on the capacity,
/// so a cache that grows keeps the bits of the results.
struct KeySplit {
  static constexpr int kStep = 64;
  int parts;
  int width;
  int least_keys = kStep;  // In a part.
  float* partials = nullptr;

  size_t bytes(int64_t rows) const { return parts == 1 ? 0 : rows * parts * (width + 2) * sizeof(float); }

  /// `width` weighted sums, then the largest score, and the sum of the weights.
  FERRULE_INLINE float* partial(int64_t row, int part) const { return partials + (row * parts + part) * (width + 2); }

  FERRULE_INLINE int part_size(KeyRange range) const {
    return round_up(max_of(ceil_div(range.end - range.begin, parts), least_keys), kStep);
  }
  /// The first part is used even if it is empty.
  FERRULE_INLINE int used(KeyRange range) const {
    return max_of(ceil_div(range.end - range.begin, part_size(range)), 1);
  }
  FERRULE_INLINE KeyRange part(KeyRange range, int index) const {
    const int begin = range.begin + index * part_size(range);
    return {begin, begin + min_of(part_size(range), range.end - begin)};
  }
};

}  // namespace ferrule
