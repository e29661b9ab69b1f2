// GEMV for block-quantised weights, with int8 dot products (dp4a). It is one launch, bound by memory bandwidth. Several
// tokens, or a token's experts, go to work-groups (blocks) of their own.
//
// Tile: a sub-group (warp) has one segment of K, a slice of 32 values for each lane, in up to 128 rows. Each thread
// quantises its slice of the token to int8, and keeps it in registers.
//
// Pipeline: the sub-group streams its segment of two rows at a step through a ring in local (shared) memory. No barrier
// ties the sub-groups together until the final sum.
#pragma once

#include "backends/simt/gemm/token_slice.h"
#include "backends/simt/moe/sort_by_expert.h"

namespace ferrule::simt {

/// The part of the kernel that is the same for all formats. A thread has only a few hundred instructions to spend, so
/// the host works out all that it can, in 32 bits.
struct MatvecWork {
  static constexpr int kMaxThreads = 512;
  static constexpr int kStepRows = 2;
  static constexpr int kMaxTeamRows = 128;  // Bounds the local memory for partial sums.

  MatmulArgs args;
  int64_t first_pair;
  Divisor pairs;  // In this launch. Neighbouring work-groups take the same rows for different pairs.
  int row_bytes;
  int width;
  bool whole_pieces;
  int teams = 0;  // A team shares rows, and its sub-groups split them into segments.
  int team_sub_groups = 0;
  int team_reciprocal = 0;  // 2^16 / team_sub_groups, rounded up.
  int team_rows = 0;

  template <class Simt>
  Grid divide(const Limits& limits, int ring_bytes, int slack_bytes) {
    constexpr int kSumBytes = sizeof(float);
    const int fitting = (limits.local_bytes - slack_bytes) / (ring_bytes + kMaxTeamRows * kSumBytes);
    const int most_sub_groups = min_of(min_of(kMaxThreads, limits.max_threads) / Simt::kLanes, fitting);
    const int segments = ceil_div(width, Simt::kLanes * kSliceSize);
    team_sub_groups = ceil_div(segments, ceil_div(segments, most_sub_groups));
    team_reciprocal = ceil_div(1 << 16, team_sub_groups);
    teams = max_of(min_of(kUsualThreads / Simt::kLanes, most_sub_groups) / team_sub_groups, 1);
    const int sub_groups = teams * team_sub_groups;

    // Launch no more work-groups than run at once, where the rows allow, since each must quantise the token for itself.
    const int core_groups = max_of(min_of(Simt::MatvecTuning::kCoreThreads / Simt::kLanes, fitting) / sub_groups, 1);
    const int64_t pair_groups = max_of<int64_t>(int64_t{limits.cores} * core_groups / pairs.value, 1);
    team_rows = static_cast<int>(
        min_of<int64_t>(round_up(ceil_div(args.out.width, pair_groups * teams), kStepRows), kMaxTeamRows));
    return {ceil_div(args.out.width, teams * team_rows) * pairs.value, sub_groups * Simt::kLanes,
            sub_groups * (ring_bytes + team_rows * kSumBytes) + slack_bytes};
  }
};

template <class Simt, class Format>
struct Matvec : MatvecWork {
  using RowSegment = Segment<Simt, Format>;
  using Tuning = typename Simt::MatvecTuning;
  static constexpr int kCoreThreads = Tuning::kCoreThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kStages = Tuning::kStages;
  static constexpr int kStepBytes = kStepRows * RowSegment::kLocalBytes;
  static constexpr int kRingBytes = kStages * kStepBytes;
  static constexpr int kCopiers = Simt::kLanes / kStepRows;  // The lanes that copy one row of a step.

  static void run(const MatmulArgs& args, const Queue& queue) {
    const int64_t launch_pairs = max_of<int64_t>((Divisor::kLimit - 1) / args.out.width, 1);
    for (int64_t first = 0; first < args.out.count; first += launch_pairs) {
      Matvec kernel{{args, first, Divisor::of(min_of(launch_pairs, args.out.count - first)),
                     static_cast<int>(args.weight.bytes.width), static_cast<int>(args.x.width),
                     args.weight.bytes.in_whole_pieces()}};
      const Grid grid = kernel.template divide<Simt>(Simt::limits(queue), kRingBytes, RowSegment::kSlackBytes);
      Simt::launch(queue, grid, kernel);
    }
  }

  /// A team's rows.
  struct Share {
    const uint8_t* bytes;
    int rows;
    bool may_round_out;
  };

  /// These are computed at each use, since keeping them would take registers from the mainloop.
  FERRULE_INLINE uint32_t row_chunk(const Simt& simt) const {
    return pairs.divide(static_cast<uint32_t>(simt.group()));
  }
  FERRULE_INLINE int64_t pair(const Simt& simt) const {
    return first_pair + (static_cast<uint32_t>(simt.group()) - row_chunk(simt) * pairs.value);
  }
  FERRULE_INLINE int team(const Simt& simt) const { return simt.sub_group() * team_reciprocal >> 16; }
  FERRULE_INLINE int64_t first_row(const Simt& simt) const {
    return (int64_t{row_chunk(simt)} * teams + team(simt)) * team_rows;
  }
  FERRULE_INLINE int64_t expert(const Simt& simt) const {
    return args.has_experts ? expert_of(args.expert_ids, pair(simt), args.experts) : 0;
  }
  FERRULE_INLINE int64_t pitch() const { return args.weight.bytes.pitches[0]; }

  FERRULE_INLINE Share share_of(const Simt& simt) const {
    const uint8_t* matrix = args.weight.bytes.data;
    const int64_t rows_left = args.out.width - first_row(simt);
    if (args.has_experts) {
      simt.await_earlier_kernels();
      if (expert(simt) < 0) return {matrix, 0, false};
      matrix = args.weight.bytes.row(expert(simt) * args.out.width);
    }
    // In a dense matrix, the bytes around an inner row are the matrix's own, so a copy may round out to 16 bytes.
    return {matrix + first_row(simt) * pitch(), static_cast<int>(min_of<int64_t>(rows_left, team_rows)),
            whole_pieces || (pitch() == row_bytes && first_row(simt) > 0 && rows_left > team_rows)};
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int member = simt.sub_group() - team(simt) * team_sub_groups;
    const Share share = share_of(simt);
    if (member == 0 && simt.lane() < min_of(share.rows, Tuning::kPrefetchRows)) {
      simt.prefetch(share.bytes + simt.lane() * pitch(), row_bytes);
    }

    const int sums_at = simt.threads() / Simt::kLanes * kRingBytes + RowSegment::kSlackBytes;
    float* sums = reinterpret_cast<float*>(simt.local() + sums_at) + simt.sub_group() * team_rows;
    FERRULE_NO_UNROLL
    for (int segment = member; segment * RowSegment::kBytes < row_bytes; segment += team_sub_groups) {
      add_segment(simt, share, segment, sums, segment == member);
    }
    simt.barrier();

    if (member != 0) return;
    FERRULE_NO_UNROLL
    for (int i = simt.lane(); i < min_of<int64_t>(args.out.width - first_row(simt), team_rows); i += Simt::kLanes) {
      float total = share.rows > 0 ? 0.0F : result_without(expert(simt));
      for (int part = 0; part < team_sub_groups && share.rows > 0; ++part) total += sums[part * team_rows + i];
      store_float(args.out.row(pair(simt)), args.x.dtype, first_row(simt) + i, total);
    }
  }

  FERRULE_INLINE void add_segment(const Simt& simt, const Share& share, int segment, float* sums, bool is_first) const {
    const int ring_at = simt.sub_group() * kRingBytes;
    const int size = min_of(row_bytes - segment * RowSegment::kBytes, RowSegment::kBytes);
    const uint8_t* first_bytes = share.bytes + segment * RowSegment::kBytes;
    const uint8_t* token =
        args.x.row(args.pairs_per_token == 1 ? pair(simt) : ferrule::divide(pair(simt), args.pairs_per_token));

    int copied_row = simt.lane() / kCopiers;
    const uint8_t* copied_bytes = first_bytes + copied_row * pitch();
    uint8_t* copy_target = simt.local() + ring_at + copied_row * RowSegment::kLocalBytes;
    const auto start_step = [&](int stage_at) FERRULE_INLINE_LAMBDA {
      if (copied_row < share.rows) {
        stage<Format, kCopiers, RowSegment::kPieces>(simt, simt.lane() % kCopiers, copy_target + stage_at, copied_bytes,
                                                     size, share.may_round_out);
      }
      simt.commit_copies();
      copied_row += kStepRows;
      copied_bytes += kStepRows * pitch();
    };

    const int first_value = (segment * Simt::kLanes + simt.lane()) * kSliceSize;
    const bool has_slice = first_value < width;
    simt.await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int stage_at = 0; stage_at < kRingBytes; stage_at += kStepBytes) start_step(stage_at);
    TokenSlice<Format> slice{};
    if (has_slice) slice.round(simt, load_slice(simt, token, args.x.dtype, first_value));

    int stage_at = 0;
    uint32_t address = low_bits(first_bytes);
    FERRULE_NO_UNROLL
    for (int row = 0; row < share.rows; row += kStepRows) {
      simt.template await_copies<kStages - 1>();
      simt.sub_group_barrier();
      // Rows past the last read stale local memory. Their sums are never stored.
      float products[kStepRows] = {};
      if (has_slice) {
        FERRULE_UNROLL
        for (int i = 0; i < kStepRows; ++i, address += static_cast<uint32_t>(pitch())) {
          products[i] =
              slice.times(simt, RowSegment::block(simt, ring_at + stage_at + i * RowSegment::kLocalBytes, address),
                          simt.lane() % Format::kSlices);
        }
      }
      simt.sub_group_barrier();
      start_step(stage_at);
      stage_at = stage_at + kStepBytes == kRingBytes ? 0 : stage_at + kStepBytes;

      // Each half of the sub-group sums one row, which saves shuffles.
      static_assert(MatvecWork::kStepRows == 2);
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
