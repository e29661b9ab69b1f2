// GEMV for block-quantised weights, with int8 dot products (dp4a). It is one launch, bound by memory bandwidth. Several
// tokens, or a token's experts, go to work-groups (blocks) of their own. gemv_mainloop.h has the tile and the pipeline.
#pragma once

#include "backends/simt/gemm/gemv_mainloop.h"
#include "backends/simt/moe/sort_by_expert.h"

namespace ferrule::simt {

/// A thread has only a few hundred instructions to spend, so the host works out all that it can, in 32 bits.
template <class Simt, class Format>
struct Matvec {
  using Tuning = typename Simt::MatvecTuning;
  using Mainloop = GemvMainloop<Simt, Format, Tuning::kStages>;
  static constexpr int kMaxThreads = kMaxGemvThreads;
  static constexpr int kCoreThreads = Tuning::kCoreThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kSlackBytes = Mainloop::RowSegment::kSlackBytes;

  MatmulArgs args;
  int64_t first_pair;
  Divisor pairs;  // In this launch. Neighbouring work-groups take the same rows for different pairs.
  GemvTeams teams;
  int team_rows;
  bool may_round_out;

  static void run(const MatmulArgs& args, const Queue& queue) {
    const GemvTeams teams = GemvTeams::of<Simt, Tuning>(Simt::limits(queue), static_cast<int>(args.x.width),
                                                        Mainloop::kRingBytes, kSlackBytes);
    const int sub_groups = teams.count * teams.sub_groups;
    const int64_t launch_pairs = max_of<int64_t>((Divisor::kLimit - 1) / args.out.width, 1);
    for (int64_t first = 0; first < args.out.count; first += launch_pairs) {
      const int64_t pairs = min_of(launch_pairs, args.out.count - first);
      // Launch no more work-groups than run at once, where the rows allow, since each must quantise the token.
      const int64_t pair_teams = max_of<int64_t>(teams.resident / pairs, 1) * teams.count;
      const int64_t waves = ceil_div(args.out.width, pair_teams * kMaxTeamRows);
      const auto rows = static_cast<int>(round_up(ceil_div(args.out.width, pair_teams * waves), kStepRows));
      const Grid grid{ceil_div(args.out.width, teams.count * rows) * pairs, sub_groups * Simt::kLanes,
                      sub_groups * (Mainloop::kRingBytes + rows * static_cast<int>(sizeof(float))) + kSlackBytes};
      Simt::launch(queue, grid, Matvec{args, first, Divisor::of(pairs), teams, rows, rounds_within_matrix(args)});
    }
  }

  /// These are computed at each use, since keeping them would take registers from the mainloop.
  FERRULE_INLINE uint32_t row_chunk(const Simt& simt) const {
    return pairs.divide(static_cast<uint32_t>(simt.group()));
  }
  FERRULE_INLINE int64_t pair(const Simt& simt) const {
    return first_pair + (static_cast<uint32_t>(simt.group()) - row_chunk(simt) * pairs.value);
  }
  FERRULE_INLINE int64_t first_row(const Simt& simt) const {
    return (int64_t{row_chunk(simt)} * teams.count + teams.team(simt)) * team_rows;
  }
  FERRULE_INLINE int64_t expert(const Simt& simt) const {
    return args.has_experts ? expert_of(args.expert_ids, pair(simt), args.experts) : 0;
  }

  FERRULE_INLINE TeamRows rows_of(const Simt& simt) const {
    const uint8_t* matrix = args.weight.bytes.data;
    const int64_t pitch = args.weight.bytes.pitches[0];
    const auto row_bytes = static_cast<int>(args.weight.bytes.width);
    int64_t rows_left = args.out.width - first_row(simt);
    if (args.has_experts) {
      simt.await_earlier_kernels();
      if (expert(simt) < 0) rows_left = 0;
      matrix = args.weight.bytes.row(max_of<int64_t>(expert(simt), 0) * args.out.width);
    }
    // In a dense matrix, the bytes around an inner row are the matrix's own, so a copy may round out to 16 bytes.
    return {matrix + first_row(simt) * pitch,
            kStepRows * pitch,
            pitch,
            static_cast<int>(min_of<int64_t>(rows_left, team_rows)),
            row_bytes,
            may_round_out || (pitch == row_bytes && first_row(simt) > 0 && rows_left > team_rows)};
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int member = simt.sub_group() - teams.team(simt) * teams.sub_groups;
    const TeamRows rows = rows_of(simt);
    if (member == 0 && simt.lane() < min_of(rows.count, Tuning::kPrefetchRows))
      simt.prefetch(rows.bytes + simt.lane() * rows.partner, rows.row_bytes);

    const int sums_at = simt.threads() / Simt::kLanes * Mainloop::kRingBytes + kSlackBytes;
    float* sums = reinterpret_cast<float*>(simt.local() + sums_at) + simt.sub_group() * team_rows;
    const uint8_t* token =
        args.x.row(args.pairs_per_token == 1 ? pair(simt) : divide(pair(simt), args.pairs_per_token));
    simt.await_earlier_kernels();
    Mainloop::fill_ring(simt, rows, member, simt.sub_group() * Mainloop::kRingBytes);
    Mainloop::run(simt, rows, {token, args.x.dtype, static_cast<int>(args.x.width)}, member, teams.sub_groups,
                  simt.sub_group() * Mainloop::kRingBytes, sums);
    simt.barrier();

    if (member != 0) return;
    FERRULE_NO_UNROLL
    for (int i = simt.lane(); i < min_of<int64_t>(args.out.width - first_row(simt), team_rows); i += Simt::kLanes) {
      float total = rows.count > 0 ? 0.0F : result_without(expert(simt));
      for (int part = 0; part < teams.sub_groups && rows.count > 0; ++part) total += sums[part * team_rows + i];
      store_float(args.out.row(pair(simt)), args.x.dtype, first_row(simt) + i, total);
    }
  }
};

}  // namespace ferrule::simt
