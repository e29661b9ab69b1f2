// The mainloop of the GEMVs that stream their weights through local (shared) memory.
//
// Tile: a sub-group (warp) has one segment of K, a slice of 32 values for each lane, in up to 128 rows. Each thread
// keeps its slice of the token in registers, as int8 for block-quantised weights.
//
// Pipeline: the sub-group streams its segment of two rows at a step through a ring in local memory. No barrier ties the
// sub-groups together until the final sum.
#pragma once

#include "backends/simt/gemm/token_slice.h"

namespace ferrule::simt {

inline constexpr int kStepRows = 2;
inline constexpr int kMaxTeamRows = 128;  // Bounds the local memory for partial sums.
inline constexpr int kMaxGemvThreads = 512;

/// How a work-group (block) is divided. A team shares rows, and its sub-groups split them into segments.
struct GemvTeams {
  int count;
  int sub_groups;  // In a team.
  int reciprocal;  // 2^16 / sub_groups, rounded up.
  int resident;    // The work-groups that the device runs at once.

  /// A sub-group takes `ring_bytes` of local memory and room for its sums, and a work-group `other_bytes` more.
  template <class Simt, class Tuning>
  static GemvTeams of(const Limits& limits, int width, int ring_bytes, int other_bytes) {
    const int sub_group_bytes = ring_bytes + kMaxTeamRows * static_cast<int>(sizeof(float));
    const int fitting = max_of((limits.local_bytes - other_bytes) / sub_group_bytes, 1);
    const int most = min_of(min_of(kMaxGemvThreads, limits.max_threads) / Simt::kLanes, fitting);
    const int segments = ceil_div(width, Simt::kLanes * kSliceSize);
    const int sub_groups = ceil_div(segments, ceil_div(segments, most));
    const int count = max_of(min_of(Tuning::kThreads / Simt::kLanes, most) / sub_groups, 1);
    const int core_groups = min_of(Tuning::kCoreThreads / Simt::kLanes / (count * sub_groups),
                                   limits.local_bytes / (count * sub_groups * sub_group_bytes + other_bytes));
    return {count, sub_groups, ceil_div(1 << 16, sub_groups), limits.cores * max_of(core_groups, 1)};
  }

  template <class Simt>
  FERRULE_INLINE int team(const Simt& simt) const {
    return simt.sub_group() * reciprocal >> 16;
  }
};

/// A team's rows. Row r is at `bytes + r / 2 * step + r % 2 * partner`.
struct TeamRows {
  const uint8_t* bytes;
  int64_t step;
  int64_t partner;
  int count;
  int row_bytes;
  bool may_round_out;
};

struct GemvToken {
  const uint8_t* values;
  DType dtype;
  int width;
};

template <class Simt, class Format, int kStages, bool kOnce = false>
struct GemvMainloop {
  using RowSegment = Segment<Simt, Format>;
  static constexpr int kStepBytes = kStepRows * RowSegment::kLocalBytes;
  static constexpr int kRingBytes = kStages * kStepBytes;
  static constexpr int kCopiers = Simt::kLanes / kStepRows;  // The lanes that copy one row of a step.

  /// A lane's share of the copies of one segment, from a step on.
  struct Copier {
    int size;
    int row;
    const uint8_t* bytes;
    uint8_t* target;

    static FERRULE_INLINE Copier of(const Simt& simt, const TeamRows& rows, int segment, int ring_at, int step) {
      const int half = simt.lane() / kCopiers;
      return {min_of(rows.row_bytes - segment * RowSegment::kBytes, RowSegment::kBytes), step * kStepRows + half,
              rows.bytes + segment * RowSegment::kBytes + step * rows.step + half * rows.partner,
              simt.local() + ring_at + half * RowSegment::kLocalBytes};
    }

    FERRULE_INLINE void start_step(const Simt& simt, const TeamRows& rows, int stage_at) {
      if (row < rows.count) {
        stage<Format, kCopiers, RowSegment::kPieces, kOnce>(simt, simt.lane() % kCopiers, target + stage_at, bytes,
                                                            size, rows.may_round_out);
      }
      simt.commit_copies();
      row += kStepRows;
      bytes += rows.step;
    }
  };

  static FERRULE_INLINE void fill_ring(const Simt& simt, const TeamRows& rows, int segment, int ring_at) {
    if (segment * RowSegment::kBytes >= rows.row_bytes) return;
    Copier copier = Copier::of(simt, rows, segment, ring_at, 0);
    FERRULE_NO_UNROLL
    for (int stage_at = 0; stage_at < kRingBytes; stage_at += kStepBytes) copier.start_step(simt, rows, stage_at);
  }

  /// sums[r] = row r times the token, over the segments from `member` on, in steps of `members`. The caller has filled
  /// the ring for the first, so that it can prepare the token while those weights load.
  static FERRULE_INLINE void run(const Simt& simt, const TeamRows& rows, const GemvToken& token, int member,
                                 int members, int ring_at, float* sums) {
    FERRULE_NO_UNROLL
    for (int segment = member; segment * RowSegment::kBytes < rows.row_bytes; segment += members) {
      add_segment(simt, rows, token, segment, ring_at, sums, segment < members);
      fill_ring(simt, rows, segment + members, ring_at);
    }
  }

  static FERRULE_INLINE void add_segment(const Simt& simt, const TeamRows& rows, const GemvToken& token, int segment,
                                         int ring_at, float* sums, bool is_first) {
    const int first_value = segment * Simt::kLanes * kSliceSize;
    const bool has_slice = first_value + simt.lane() * TokenSlice<Format>::kLaneStride < token.width;
    TokenSlice<Format> slice{};
    if (has_slice) slice.load(simt, token.values, token.dtype, first_value, token.width);

    Copier copier = Copier::of(simt, rows, segment, ring_at, kStages);
    int stage_at = 0;
    uint32_t address = low_bits(rows.bytes) + segment * RowSegment::kBytes;
    FERRULE_NO_UNROLL
    for (int row = 0; row < rows.count; row += kStepRows, address += static_cast<uint32_t>(rows.step)) {
      simt.template await_copies<kStages - 1>();
      simt.sub_group_barrier();
      // Rows past the last read stale local memory. Their sums are never stored.
      float products[kStepRows] = {};
      if (has_slice) {
        FERRULE_UNROLL
        for (int i = 0; i < kStepRows; ++i) {
          products[i] = slice.times_segment(simt, ring_at + stage_at + i * RowSegment::kLocalBytes,
                                            address + i * static_cast<uint32_t>(rows.partner));
        }
      }
      simt.sub_group_barrier();
      copier.start_step(simt, rows, stage_at);
      stage_at = stage_at + kStepBytes == kRingBytes ? 0 : stage_at + kStepBytes;

      // Each half of the sub-group sums one row, which saves shuffles.
      static_assert(kStepRows == 2);
      const bool upper = simt.lane() >= kCopiers;
      const float own =
          (upper ? products[1] : products[0]) + simt.shuffle_xor(upper ? products[0] : products[1], kCopiers);
      const float sum = sum_over_lanes(simt, own, kCopiers);
      float& kept = sums[row + simt.lane() / kCopiers];
      if (simt.lane() % kCopiers == 0) kept = is_first ? sum : kept + sum;
    }
  }
};

}  // namespace ferrule::simt
