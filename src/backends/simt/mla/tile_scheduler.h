// The tile scheduler of every GPU kernel for MLA. A kernel asks `for_each_block` for its blocks of queries, and is told
// where their results go. Decode splits long sequences along the keys (split-KV), and a second kernel merges the parts.
#pragma once

#include <numeric>

#include "backends/simt/norm/teams.h"
#include "backends/simt/primitives/floats.h"
#include "backends/simt/primitives/search.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// `load_floats`, for FP8 codes too.
template <class Simt>
FERRULE_INLINE Pack load_values(const Simt& simt, const uint8_t* row, DType dtype, int64_t first,
                                int64_t count = kPack) {
  if (dtype != DType::kFloat8E4M3) return load_floats<kPack>(simt, row, dtype, first, count);
  uint64_t codes = 0;
  if (count >= kPack && reinterpret_cast<uintptr_t>(row + first) % kPack == 0) {
    codes = *reinterpret_cast<const uint64_t*>(row + first);
  } else {
    FERRULE_NO_UNROLL
    for (int i = 0; i < kPack && i < count; ++i) codes |= uint64_t{row[first + i]} << (8 * i);
  }
  Pack values;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) values[i] = fp8_value(static_cast<uint32_t>(codes >> (8 * i)));
  return values;
}

template <class Args>
struct FlashWork;

/// In prefill, each work-group (a CUDA block) has one block of queries.
template <>
struct FlashWork<MlaPrefillArgs> {
  MlaPrefillArgs args;
  int block_rows;

  static FlashWork of(const MlaPrefillArgs& args, int block_rows, int /*resident_groups*/, const Queue& /*queue*/) {
    return {args, block_rows};
  }
  int64_t groups() const { return args.queries.block_count(block_rows) * args.heads; }
  static size_t scratch_bytes() { return 0; }
  template <class Simt>
  void finish(const Queue& /*queue*/) const {}

  template <class Simt, class Visit>
  FERRULE_INLINE void for_each_block(const Simt& simt, const Visit& visit) const {
    // The last query blocks see the most keys. They go first, so that the short ones even out the cores.
    const int64_t rank = divide(simt.group(), args.heads);
    const TokenBlock tokens =
        find_block(simt, args.queries, args.queries.block_count(block_rows) - 1 - rank, block_rows);
    const QueryBlock block =
        args.block(tokens.sequence, static_cast<int>(simt.group() - rank * args.heads), tokens.skipped, block_rows);
    if (block.rows > 0) visit(block);
  }

  template <class Simt>
  static FERRULE_INLINE bool is_bad(const Simt& /*simt*/, const QueryBlock& block) {
    return block.is_bad;
  }
  FERRULE_INLINE DType out_dtype(const QueryBlock& /*block*/) const { return args.out.dtype; }
  FERRULE_INLINE uint8_t* out(const QueryBlock& block, int index) const { return args.out.row(block.row(index)); }
  FERRULE_INLINE float& lse(const QueryBlock& block, int index) const { return *args.lse.row<float>(block.row(index)); }
};

/// In decode, the plan lays the sequences' key tiles end to end, and each worker takes an equal run of them. So a
/// worker shares at most two sequences with other workers. Their partial results wait in its two slots for
/// `MergeShares`.
///
/// In a batch-invariant call, a sequence is cut by its own length alone. Each has slots for the most parts that it can
/// have, and the workers take turns with those.
template <>
struct FlashWork<MlaDecodeArgs> {
  MlaDecodeArgs args;
  int block_rows;
  int row_blocks;  // The work-groups of a worker.
  int workers;
  float* partials;
  int own_slots = 0;  // Of a sequence, in a batch-invariant call.

  static FlashWork of(const MlaDecodeArgs& args, int block_rows, int resident_groups, const Queue& queue) {
    const int row_blocks = ceil_div(args.sequence_rows(), block_rows);
    FlashWork work{args, block_rows, row_blocks, max_of(resident_groups / row_blocks, 1),
                   reinterpret_cast<float*>(queue.scratch)};
    if (!queue.is_batch_invariant) return work;
    constexpr int kSequenceRows = 1024;  // Of partial results.
    work.own_slots = min_of(ceil_div(kSequenceRows, max_of(args.sequence_rows(), 16)), work.workers);
    // With a common factor, the first parts of all sequences would go to a few of the workers.
    while (std::gcd(work.own_slots, work.workers) > 1) ++work.own_slots;
    return work;
  }
  int64_t groups() const { return int64_t{workers} * row_blocks; }
  size_t scratch_bytes() const {
    const size_t slots = own_slots > 0 ? args.keys.sequences * own_slots : 2 * workers;
    return has_parts() ? slots * args.sequence_rows() * pitch() * sizeof(float) : 0;
  }
  bool has_parts() const { return own_slots > 0 ? own_slots > 1 : workers > 1; }
  template <class Simt>
  void finish(const Queue& queue) const;

  /// The floats in a partial row: its values, and at the end its log-sum-exp.
  FERRULE_HOST_INLINE int64_t pitch() const { return round_up(args.out.width, kPack) + kPack; }
  FERRULE_INLINE float* partial(int slot, int64_t row) const {
    return partials + (int64_t{slot} * args.sequence_rows() + row) * pitch();
  }

  /// If the sequences are of about one length, each counts as the longest, so that no worker's run crosses the end of a
  /// sequence. A run is then either whole sequences or an equal part of one.
  struct Shares {
    int64_t tiles;
    int64_t longest = 0;
    int64_t whole = 0;
    int parts = 0;
  };

  FERRULE_INLINE Shares shares() const {
    const int64_t count = args.keys.sequences;
    const int64_t tiles = max_of<int64_t>(divide(args.plan[count] + workers - 1, workers), 1);
    const int64_t longest = max_of<int64_t>(args.plan[count + 1] - PlanArgs::kOverhead, 1);
    const int64_t whole = divide(count + workers - 1, workers);
    const auto parts = static_cast<int>(max_of<int64_t>(divide(workers, count), 1));
    const int64_t even = divide(longest + parts - 1, parts);
    if (workers > 1 && whole * (even + PlanArgs::kOverhead) > tiles + tiles / 12 + PlanArgs::kOverhead) return {tiles};
    return even == longest ? Shares{tiles, longest, whole} : Shares{even, longest, 0, parts};
  }

  struct Tiles {
    int64_t begin;
    int64_t end;
  };

  FERRULE_INLINE Tiles tiles_of(int64_t sequence, const Shares& share) const {
    const int64_t begin = sequence * share.parts * share.tiles;
    return share.longest > 0 ? Tiles{begin, begin + share.longest}
                             : Tiles{args.plan[sequence] + PlanArgs::kOverhead, args.plan[sequence + 1]};
  }

  /// In a batch-invariant call. A part has enough keys to outweigh its partial results.
  FERRULE_INLINE int own_part_keys(int length) const {
    return round_up(max_of(ceil_div(length, own_slots), 128 + 8 * min_of(args.sequence_rows(), 128)),
                    PlanArgs::kTileKeys);
  }

  template <class Simt, class Visit>
  FERRULE_INLINE void for_each_block(const Simt& simt, const Visit& visit) const {
    const int worker = static_cast<int>(simt.group()) / row_blocks;
    const int first_row = (static_cast<int>(simt.group()) - worker * row_blocks) * block_rows;
    const Shares share = shares();
    const int64_t begin = worker * share.tiles;
    int64_t sequence = share.parts > 0 ? worker / share.parts : worker * share.whole;
    int64_t end = min_of(sequence + max_of<int64_t>(share.whole, 1), args.keys.sequences);
    int part = 0;
    if (own_slots > 0) {
      sequence = worker / own_slots;
      part = worker % own_slots;
      end = args.keys.sequences;
    } else if (share.longest == 0) {
      end = args.keys.sequences;
      sequence =
          last_at_most(simt, end + 1, begin, [&](int64_t each) FERRULE_INLINE_LAMBDA { return args.plan[each]; });
    }
    const auto advance = [&]() FERRULE_INLINE_LAMBDA {
      const int step = own_slots > 0 ? (part + workers) / own_slots : 1;
      sequence += step;
      part += workers - step * own_slots;
    };
    FERRULE_NO_UNROLL
    for (; sequence < end; advance()) {
      QueryBlock block = args.block(sequence, first_row, block_rows);
      if (own_slots > 0) {
        const int length = block.keys.end;
        const int size = own_part_keys(length);
        if (part > 0 && int64_t{part} * size >= length) continue;
        block.keys = {part * size, part * size + min_of(size, length - part * size)};
        if (length > size) block.slot = static_cast<int>(sequence * own_slots + part);
      } else if (share.whole == 0) {
        const Tiles tiles = tiles_of(sequence, share);
        const int64_t tile = begin - tiles.begin;
        const bool ends_here = tiles.end <= begin + share.tiles;
        if (tile + share.tiles <= 0 || tiles.end <= begin) return;
        // The last part goes to the sequence's true end, so a plan made for other lengths misses no key.
        block.keys = {key_of(tile, block.keys.end),
                      ends_here ? block.keys.end : key_of(tile + share.tiles, block.keys.end)};
        if (tile > 0 || !ends_here) block.slot = 2 * worker + (tile > 0 ? 0 : 1);
      }
      visit(block);
    }
  }

  static FERRULE_INLINE int key_of(int64_t tile, int length) {
    return static_cast<int>(
        min_of<int64_t>(min_of<int64_t>(max_of<int64_t>(tile, 0), length) * PlanArgs::kTileKeys, length));
  }

  /// Whether the block's length or any of its pages is out of range. All lanes take part.
  template <class Simt>
  FERRULE_INLINE bool is_bad(const Simt& simt, const QueryBlock& block) const {
    const PagedKeys& keys = args.keys;
    const int end = block.keys.begin < block.keys.end ? keys.column(block.keys.end - 1) + 1 : 0;
    uint32_t found = block.is_bad ? 1 : 0;
    for (int column = keys.column(block.keys.begin) + simt.lane(); column < end; column += Simt::kLanes)
      found |= keys.exists(keys.page(block.source, column)) ? 0 : 1;
    return simt.max_over_lanes(found) != 0;
  }

  FERRULE_INLINE DType out_dtype(const QueryBlock& block) const {
    return block.slot < 0 ? args.out.dtype : DType::kFloat32;
  }
  FERRULE_INLINE uint8_t* out(const QueryBlock& block, int index) const {
    if (block.slot < 0) return args.out.row(block.row(index));
    return reinterpret_cast<uint8_t*>(partial(block.slot, block.row(index) - block.source * args.sequence_rows()));
  }
  FERRULE_INLINE float& lse(const QueryBlock& block, int index) const {
    return block.slot < 0 ? *args.lse.row<float>(block.row(index))
                          : reinterpret_cast<float*>(out(block, index))[pitch() - 1];
  }
};

/// Merges the partial results of split-KV, with a team of threads for each pack of a result. With fewer sequences, each
/// has more parts, and the team is larger. A team's threads lie apart, so that neighbouring threads read neighbouring
/// packs.
template <class Simt>
struct MergeShares {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kPartsAtOnce = Simt::AttentionTuning::kKeys;
  static constexpr int kMaxTeam = 16;

  FlashWork<MlaDecodeArgs> work;
  int team_size;

  static void launch(const FlashWork<MlaDecodeArgs>& work, const Queue& queue) {
    const auto wanted = static_cast<uint64_t>(ceil_div<int64_t>(work.workers, 2 * work.args.keys.sequences));
    // The team sets the order of the sums.
    const int size = work.own_slots > 0 ? 2 : min_of(static_cast<int>(std::bit_ceil(wanted)), int{kMaxTeam});
    const int64_t groups = ceil_div(work.args.out.count * ceil_div(work.args.out.width, kPack) * size, kMaxThreads);
    Simt::launch(queue, {groups, kMaxThreads, size > 1 ? int{sizeof(Sum)} * kMaxThreads : 0}, MergeShares{work, size});
  }

  struct Sum {
    Pack values{};
    float largest = no_score();
    float total = 0;

    FERRULE_INLINE void raise(const Simt& simt, float other) {
      const float before = largest;
      largest = simt.max(largest, other);
      const float factor = simt.exp2((before - score_base(largest)) * kLog2E);
      total *= factor;
      values = values * filled<kPack>(factor);
    }
  };

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const MlaDecodeArgs& args = work.args;
    const int64_t packs = ceil_div(args.out.width, kPack);
    const int teams = kMaxThreads / team_size;
    const int64_t item = simt.group() * teams + (simt.thread() & (teams - 1));
    const int64_t row = min_of(divide(item, packs), args.out.count - 1);
    const int64_t channel = (item - row * packs) * kPack;
    const int64_t sequence = divide(row, args.sequence_rows());
    const int member = simt.thread() / teams;
    // The plan is read before the wait. That is safe: the previous kernel has read the plan too, and must not let this
    // one start before the plan is ready.
    const auto shares = work.shares();
    const bool is_own = work.own_slots > 0;
    if (!is_own && shares.whole > 0) return simt.group() == 0 ? simt.await_earlier_kernels() : void();
    const auto worker_of = [&](int64_t tile) FERRULE_INLINE_LAMBDA {
      return static_cast<int>(min_of<int64_t>(divide(max_of<int64_t>(tile, 0), shares.tiles), work.workers - 1));
    };
    const int length = is_own ? args.keys.length(sequence) : 0;
    const int first =
        is_own ? static_cast<int>(sequence) * work.own_slots : worker_of(work.tiles_of(sequence, shares).begin);
    const int last =
        is_own ? first + (length - 1) / work.own_part_keys(length) : worker_of(work.tiles_of(sequence, shares).end - 1);
    const bool merges = last > first && channel < args.out.width;

    Sum sum;
    simt.await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int worker = first + member; merges && worker <= last; worker += kPartsAtOnce * team_size) {
      Pack values[kPartsAtOnce];
      float lses[kPartsAtOnce];
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const int other = min_of(worker + i * team_size, last);
        const float* partial =
            work.partial(is_own ? other : 2 * other + (other == first ? 1 : 0), row - sequence * args.sequence_rows());
        values[i] = Stored<float, kPack>::load(simt, partial + channel).values();
        lses[i] = partial[work.pitch() - 1];
      }
      // This has no branch, since the compiler would move the loads behind one.
      float largest = no_score();
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        lses[i] = worker + i * team_size > last ? no_score() : lses[i];
        largest = simt.max(largest, lses[i]);
      }
      sum.raise(simt, largest);
      FERRULE_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float weight = simt.exp2((lses[i] - score_base(sum.largest)) * kLog2E);
        sum.total += weight;
        sum.values = sum.values + values[i] * filled<kPack>(weight);
      }
    }
    if (team_size > 1) add_team(simt, sum, merges && member == 0);
    if (!merges || member != 0) return;
    store_floats(simt, args.out.row(row), args.out.dtype, channel,
                 sum.values * filled<kPack>(sum.total == 0 ? 0 : 1 / sum.total), args.out.width - channel);
    if (channel == 0) *args.lse.row<float>(row) = sum.largest + simt.log2(sum.total) / kLog2E;
  }

  FERRULE_INLINE void add_team(const Simt& simt, Sum& sum, bool leads) const {
    const int teams = kMaxThreads / team_size;
    auto* sums = reinterpret_cast<Sum*>(simt.local());
    sums[simt.thread()] = sum;
    simt.barrier();
    if (!leads) return;
    float largest = no_score();
    for (int member = 1; member < team_size; ++member)
      largest = simt.max(largest, sums[simt.thread() + member * teams].largest);
    sum.raise(simt, largest);
    for (int member = 1; member < team_size; ++member) {
      const Sum& other = sums[simt.thread() + member * teams];
      const float weight = simt.exp2((other.largest - score_base(sum.largest)) * kLog2E);
      sum.total += other.total * weight;
      sum.values = sum.values + other.values * filled<kPack>(weight);
    }
  }
};

template <class Simt>
void FlashWork<MlaDecodeArgs>::finish(const Queue& queue) const {
  if (has_parts()) MergeShares<Simt>::launch(*this, queue);
}

/// `Body` has `work_for(args, queue)`, and `launch(work, queue)`.
template <class Simt, class Body, class Args>
void run_flash(const Args& args, const Queue& queue) {
  const FlashWork<Args> work = Body::work_for(args, queue);
  Body::launch(work, queue);
  work.template finish<Simt>(queue);
}

template <class Simt, class Body, class Args>
Kernel flash_kernel(const char* name, const Args& args, const Queue& queue) {
  return make_kernel<run_flash<Simt, Body, Args>>(name, Body::work_for(args, queue).scratch_bytes());
}

}  // namespace ferrule::simt
