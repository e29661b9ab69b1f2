// A GEMV with its prologue and epilogue, for up to three matrices of different types, as one launch.
//
// A work-group (block) has rows of one matrix, and branches to the mainloop of that matrix's format. Before it waits
// for the kernel before, it starts its first weights on their way to the L2 cache, so they load during the prologue.
#pragma once

#include <algorithm>

#include "backends/simt/gemm/gemv_epilogue.h"
#include "backends/simt/gemm/gemv_mainloop.h"
#include "backends/simt/moe/moe.h"
#include "backends/simt/moe/sort_by_expert.h"
#include "formats/all.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// Which two rows a step of the mainloop takes.
enum class RowPairs : uint8_t { kNeighbours, kGateAndFactor, kRopeHalves };

/// One part's weight.
struct GemvMatrix {
  const uint8_t* bytes;
  int64_t pitch;
  int64_t expert_pitch;
  int rows;
  int row_bytes;
  int first_chunk;  // Of rows. Each chunk has a work-group for each pair.
  QuantType type;
  bool may_round_out;

  static GemvMatrix of(const MatmulArgs& args) {
    const Rows& rows = args.weight.bytes;
    return {rows.data,
            rows.pitches[0],
            args.experts > 1 ? rows.row(args.out.width) - rows.data : 0,
            static_cast<int>(args.out.width),
            static_cast<int>(rows.width),
            INT32_MAX,
            args.weight.type,
            rounds_within_matrix(args)};
  }
};

/// A team's place in the product.
struct GemvPlace {
  int pair;
  int chunk;
  int part;
  int first_row;
  int steps;
};

/// What a sub-group (warp) works out before its wait. It stays in local memory, since the mainloop needs every
/// register.
struct alignas(16) GemvTask {
  TeamRows rows;
  GemvPlace place;
  int member;
  int64_t expert;
  GemvToken token;
};

template <class Simt, class... Formats>
struct FusedMatvec {
  using Tuning = std::conditional_t<(formats::is_float_type(Formats::kType) && ...), typename Simt::FusedFloatTuning,
                                    typename Simt::FusedMatvecTuning>;
  template <class Format>
  using Mainloop = GemvMainloop<Simt, Format, Tuning::kStages, true>;
  using Place = GemvPlace;
  static constexpr int kMaxThreads = kMaxGemvThreads;
  static constexpr int kCoreThreads = Simt::MatvecTuning::kCoreThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kMaxParts = FusedMatmulArgs::kMaxParts;
  static constexpr int kSlackBytes = 16;

  NormPrologue norm;
  TopExpertsArgs route;
  GemvMatrix matrices[kMaxParts];
  SumEpilogue sums[kMaxParts];
  GateEpilogue gate;
  RopeEpilogue rope;
  FlatRows x;
  Indices expert_ids;
  int64_t experts;  // Or 0.
  Divisor pairs;
  Divisor pairs_per_token;
  GemvTeams teams;
  int width;
  int ring_bytes;
  int team_steps;
  int prefetch_rows;
  RowPairs row_pairs;
  DType dtype;

  /// With the sub-group's task, which comes first. 0 if a part has another format.
  static int ring_bytes_of(const FusedMatmulArgs& args) {
    int most = 0;
    for (int part = 0; part < args.part_count; ++part) {
      const QuantType type = args.parts[part].product.weight.type;
      const int bytes = ((type == Formats::kType ? Mainloop<Formats>::kRingBytes : 0) + ...);
      if (bytes == 0) return 0;
      most = max_of(most, bytes);
    }
    return most + static_cast<int>(sizeof(GemvTask));
  }

  static Kernel kernel(const FusedMatmulArgs& args, const Queue& queue) {
    const int ring_bytes = ring_bytes_of(args);
    const int least_bytes = ring_bytes + 4 * kMaxTeamRows + kSlackBytes + NormPrologue::local_bytes(args.norm);
    const bool fits = ring_bytes > 0 && 2 * least_bytes <= Simt::limits(queue).local_bytes;
    int64_t bytes = 0;
    for (int part = 0; part < args.part_count; ++part) {
      const MatmulArgs& product = args.parts[part].product;
      bytes += product.out.count * product.out.width * product.weight.bytes.width;
    }
    // A few long rows, as of a router, would go to a few warps here. The float GEMV spreads them out.
    const MatmulArgs& first = args.first();
    const bool is_narrow = formats::is_float_type(first.weight.type) && args.part_count == 1 &&
                           first.out.width < Simt::limits(queue).cores && first.weight.bytes.width >= 4096;
    return fits && !is_narrow && bytes <= Tuning::kMostBytes ? make_kernel<run>("fused_matvec") : Kernel{};
  }

  static void run(const FusedMatmulArgs& args, const Queue& queue) {
    const MatmulArgs& first = args.first();
    FusedMatvec kernel{};
    kernel.norm = NormPrologue::of<Simt>(args.norm, queue);
    kernel.route = args.route;
    for (int part = 0; part < kMaxParts; ++part) {
      kernel.matrices[part] = GemvMatrix::of(args.parts[part].product);
      kernel.sums[part] = SumEpilogue::of(args.parts[part]);
    }
    kernel.gate = GateEpilogue::of(args);
    kernel.rope = RopeEpilogue::of(args.rope);
    kernel.x = FlatRows::of(first.x);
    kernel.expert_ids = first.expert_ids;
    kernel.experts = first.has_experts ? first.experts : 0;
    kernel.pairs = Divisor::of(first.out.count);
    kernel.pairs_per_token = Divisor::of(first.pairs_per_token);
    kernel.width = static_cast<int>(first.x.width);
    kernel.ring_bytes = ring_bytes_of(args);
    kernel.row_pairs = args.has_rope() ? RowPairs::kRopeHalves : RowPairs::kNeighbours;
    if (args.is_gated()) kernel.row_pairs = RowPairs::kGateAndFactor;
    kernel.dtype = first.x.dtype;
    const Grid grid = kernel.divide(args, Simt::limits(queue));
    Simt::launch(queue, grid, kernel);
  }

  /// Launches no more work-groups than run at once, where the rows allow, since each has its own prologue.
  Grid divide(const FusedMatmulArgs& args, const Limits& limits) {
    const int other_bytes = kSlackBytes + NormPrologue::local_bytes(args.norm);
    teams = GemvTeams::of<Simt, Tuning>(limits, width, ring_bytes, other_bytes);
    const int matrix_count = args.is_gated() ? 1 : args.part_count;
    int all_steps = 0;
    for (int part = 0; part < matrix_count; ++part) all_steps += steps_in(matrices[part]);
    const int pair_groups = max_of(teams.resident / static_cast<int>(pairs.value) - (matrix_count - 1), 1);
    team_steps = ceil_div(all_steps, pair_groups * teams.count);
    team_steps = ceil_div(team_steps, ceil_div(team_steps, kMaxTeamRows / kStepRows));  // In waves of equal length.
    // With RoPE, a team stays within half of the rotated channels.
    if (args.has_rope()) team_steps = min_of(team_steps, rope.half);
    while (args.has_rope() && rope.half % team_steps != 0) team_steps = team_steps % (kMaxTeamRows / kStepRows) + 1;

    int chunks = 0;
    for (int part = 0; part < matrix_count; ++part) {
      matrices[part].first_chunk = chunks;
      chunks += ceil_div(steps_in(matrices[part]), teams.count * team_steps);
    }
    const int64_t groups = int64_t{chunks} * pairs.value;
    const int64_t all_teams = min_of<int64_t>(groups, teams.resident) * teams.count;
    prefetch_rows = static_cast<int>(ceil_div(Tuning::kEarlyBytes / all_teams, matrices[0].row_bytes));
    const int sub_groups = teams.count * teams.sub_groups;
    return {groups, sub_groups * Simt::kLanes, sub_groups * (ring_bytes + sum_bytes()) + other_bytes};
  }

  FERRULE_HOST_INLINE int steps_in(const GemvMatrix& matrix) const {
    return row_pairs == RowPairs::kGateAndFactor ? matrix.rows : ceil_div(matrix.rows, kStepRows);
  }
  /// A sub-group's.
  FERRULE_HOST_INLINE int sum_bytes() const { return round_up(team_steps * kStepRows * 4, 16); }

  FERRULE_INLINE Place place_of(const Simt& simt) const {
    const auto chunk = static_cast<int>(pairs.divide(static_cast<uint32_t>(simt.group())));
    const int part = (chunk >= matrices[1].first_chunk ? 1 : 0) + (chunk >= matrices[2].first_chunk ? 1 : 0);
    const int step = ((chunk - matrices[part].first_chunk) * teams.count + teams.team(simt)) * team_steps;
    int first_row = row_pairs == RowPairs::kNeighbours ? kStepRows * step : step;
    if (row_pairs == RowPairs::kRopeHalves) first_row += step / rope.half * rope.half;
    return {static_cast<int>(simt.group()) - chunk * static_cast<int>(pairs.value), chunk, part, first_row,
            min_of(steps_in(matrices[part]) - step, team_steps)};
  }

  FERRULE_INLINE TeamRows rows_of(const Place& place, int64_t expert) const {
    const GemvMatrix& matrix = matrices[place.part];
    const int64_t offset = expert * matrix.expert_pitch + place.first_row * matrix.pitch;
    TeamRows rows{matrix.bytes + offset, matrix.pitch,        0, expert < 0 ? 0 : kStepRows * place.steps,
                  matrix.row_bytes,      matrix.may_round_out};
    int end_row = place.first_row + place.steps;
    if (row_pairs == RowPairs::kNeighbours) {
      rows.step = kStepRows * matrix.pitch;
      rows.partner = matrix.pitch;
      rows.count = min_of(rows.count, matrix.rows - place.first_row);
      end_row += place.steps;
    } else if (row_pairs == RowPairs::kRopeHalves) {
      rows.partner = rope.half * matrix.pitch;
      end_row += rope.half;
    } else {
      rows.partner = matrices[1].bytes - matrix.bytes;
      rows.may_round_out &= matrices[1].may_round_out;
    }
    // In a dense matrix, the bytes around an inner row are the matrix's own, so a copy may round out to 16 bytes.
    rows.may_round_out |= matrix.pitch == matrix.row_bytes && place.first_row > 0 && end_row < matrix.rows;
    return rows;
  }

  FERRULE_INLINE void prefetch(const Simt& simt, const TeamRows& rows, int member) const {
    const int end = min_of(rows.count, prefetch_rows);
    for (int row = simt.lane() * teams.sub_groups + member; row < end; row += Simt::kLanes * teams.sub_groups)
      simt.prefetch(rows.bytes + row / kStepRows * rows.step + row % kStepRows * rows.partner, rows.row_bytes);
  }

  /// With routing, one sub-group ranks the experts up to the pair's. All of them at once would slow each other down.
  FERRULE_INLINE int64_t find_expert(const Simt& simt, const Place& place) const {
    if (!route.ids.exists()) return expert_of(expert_ids, place.pair, experts);
    int& found = *reinterpret_cast<int*>(sums_of(simt, 0) - kSlackBytes);
    const auto chosen = static_cast<int>(route.ids.width);
    const int token = place.pair / chosen;
    const int rank = place.pair - token * chosen;
    if (simt.sub_group() == 0) {
      RankedExperts<Simt> ranked(simt, route, token);
      FERRULE_NO_UNROLL
      for (int i = 0; i <= rank; ++i) ranked.advance(simt, route, token);
      if (simt.lane() == 0) found = ranked.expert;
    }
    if (place.chunk == 0 && rank == 0 && simt.sub_group() == simt.threads() / Simt::kLanes - 1)
      TopExperts<Simt>::route(simt, route, token, true);
    simt.barrier();
    return found < experts ? found : kGivesNans;
  }

  FERRULE_INLINE void prepare(const Simt& simt, GemvTask& task) const {
    const int member = simt.sub_group() - teams.team(simt) * teams.sub_groups;
    const Place place = place_of(simt);
    int64_t expert = 0;
    if (simt.thread() == 0 && simt.group() == 0) norm.prefetch(simt, width);
    if (experts > 0) {
      simt.await_earlier_kernels();
      expert = find_expert(simt, place);
    }
    const TeamRows rows = rows_of(place, expert);
    if (simt.group() < teams.resident) prefetch(simt, rows, member);
    const uint8_t* token =
        norm.exists() ? norm_memory(simt) + NormPrologue::kPartialBytes : x.row(pairs_per_token.divide(place.pair));
    if (simt.lane() == 0) task = {rows, place, member, expert, {token, dtype, width}};
    simt.sub_group_barrier();
  }

  /// Local memory has the rings, then the sums, and then what the norm needs.
  FERRULE_INLINE uint8_t* sums_of(const Simt& simt, int sub_group) const {
    return simt.local() + simt.threads() / Simt::kLanes * ring_bytes + kSlackBytes + sub_group * sum_bytes();
  }
  FERRULE_INLINE uint8_t* norm_memory(const Simt& simt) const { return sums_of(simt, simt.threads() / Simt::kLanes); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    GemvTask& task = *reinterpret_cast<GemvTask*>(simt.local() + simt.sub_group() * ring_bytes);
    const int ring_at = simt.sub_group() * ring_bytes + static_cast<int>(sizeof(GemvTask));
    prepare(simt, task);
    simt.await_earlier_kernels();
    ((matrices[task.place.part].type == Formats::kType
          ? Mainloop<Formats>::fill_ring(simt, task.rows, task.member, ring_at)
          : void()),
     ...);
    if (norm.exists()) {
      const uint32_t token = pairs_per_token.divide(task.place.pair);
      norm.run(simt, token, dtype, width, norm_memory(simt),
               task.place.chunk == 0 && token * pairs_per_token.value == static_cast<uint32_t>(task.place.pair));
    }
    auto* sums = reinterpret_cast<float*>(sums_of(simt, simt.sub_group()));
    ((matrices[task.place.part].type == Formats::kType
          ? Mainloop<Formats>::run(simt, task.rows, task.token, task.member, teams.sub_groups, ring_at, sums)
          : void()),
     ...);
    simt.barrier();
    if (task.member == 0) finish(simt, task.place, sums, task.expert);
  }

  FERRULE_INLINE void finish(const Simt& simt, const Place place, const float* team_sums, int64_t expert) const {
    const bool are_neighbours = row_pairs == RowPairs::kNeighbours;
    FERRULE_NO_UNROLL
    for (int step = simt.lane(); step < place.steps; step += Simt::kLanes) {
      const int row = place.first_row + (are_neighbours ? kStepRows * step : step);
      const int other_row = row + (are_neighbours ? 1 : rope.half);
      const int other_part = row_pairs == RowPairs::kGateAndFactor ? 1 : place.part;
      const bool has_other = other_row < matrices[other_part].rows;
      float one = result_without(expert);
      float other = one;
      for (int member = 0; member < teams.sub_groups && expert >= 0; ++member) {
        one += team_sums[member * sum_bytes() / 4 + kStepRows * step];
        other += team_sums[member * sum_bytes() / 4 + kStepRows * step + 1];
      }
      one = sums[place.part].run(one, dtype, place.pair, expert, row);
      if (has_other) other = sums[other_part].run(other, dtype, place.pair, expert, other_row);
      if (row_pairs == RowPairs::kRopeHalves) rope.run(simt, one, other, dtype, place.part, place.pair, row);
      if (gate.out.data == nullptr) continue;
      gate.run(simt, one, are_neighbours ? 1.0F : other, dtype, place.pair, row);
      if (are_neighbours && has_other) gate.run(simt, other, 1.0F, dtype, place.pair, other_row);
    }
  }
};

inline bool suits_fused_matvec(const FusedMatmulArgs& args) {
  constexpr int64_t kMaxRows = 1 << 24;
  const MatmulArgs& first = args.first();
  bool suits = first.x.width <= kMaxIndexedWidth / 4;
  for (int part = 0; part < args.part_count; ++part) {
    const MatmulArgs& product = args.parts[part].product;
    suits &= product.out.count * product.out.width <= kMaxRows;
    if (!formats::is_float_type(product.weight.type)) continue;
    // The float GEMV reads a weight once for several tokens, and this one does not.
    suits &= first.out.count <= first.experts && formats::float_dtype(product.weight.type) == first.x.dtype &&
             first.x.in_whole_pieces() && product.weight.bytes.in_whole_pieces();
  }
  if (args.has_rope()) suits &= args.rope.q.width % args.rope.cos.width == 0;
  if (!args.is_gated()) return suits;
  const GemvMatrix gate = GemvMatrix::of(first);
  const GemvMatrix factor = GemvMatrix::of(args.parts[1].product);
  return suits && gate.type == factor.type && gate.pitch == factor.pitch && gate.expert_pitch == factor.expert_pitch;
}

/// The types that files mix within a layer's q, k and v share a kernel. One kernel for all would take SYCL minutes to
/// compile when it is first used.
template <class Simt>
Kernel fused_matvec(const FusedMatmulArgs& args, const Queue& queue) {
  using namespace formats;
  if (!suits_fused_matvec(args) || (args.norm.out.exists() && !NormPrologue::suits<Simt>(args.norm, queue))) return {};
  for (const auto choose :
       {FusedMatvec<Simt, FloatFormat<BFloat16>, FloatFormat<Half>, FloatFormat<float>>::kernel,
        FusedMatvec<Simt, Q4_K, Q5_K, Q6_K, Q8_0>::kernel, FusedMatvec<Simt, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0>::kernel,
        FusedMatvec<Simt, Q2_K, Q3_K, Q4_K, Q5_K>::kernel,
        FusedMatvec<Simt, IQ4_NL, IQ4_XS, Q5_K, MXFP4, NVFP4>::kernel,
        FusedMatvec<Simt, IQ2_S, IQ3_XXS, IQ3_S, Q4_K>::kernel,
        FusedMatvec<Simt, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, Q4_K>::kernel,
        FusedMatvec<Simt, Q1_0, Q2_0, TQ1_0, TQ2_0>::kernel}) {
    if (const Kernel kernel = choose(args, queue); kernel.run != nullptr) return kernel;
  }
  return {};
}

}  // namespace ferrule::simt
