// The tile scheduler of every GPU kernel for MLA and for paged attention. A kernel asks `for_each_block` for its blocks
// of queries, and is told where their results go. Decode splits long sequences along the keys (split-KV), and
// merge_shares.h merges the parts.
#pragma once

#include <numeric>

#include "backends/simt/attention/paged.h"
#include "backends/simt/norm/teams.h"
#include "backends/simt/primitives/search.h"
#include "backends/simt/primitives/values.h"

namespace ferrule::simt {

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
  template <class Simt>
  static FERRULE_INLINE float result_factor(const Simt& /*simt*/, const QueryBlock& /*block*/, int /*index*/,
                                            const SoftmaxEnd& end) {
    return end.factor;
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
template <class Args>
struct FlashWork {
  Args args;
  int block_rows;
  int row_blocks;  // The work-groups of a worker.
  int workers;
  float* partials;
  int own_parts = 0;  // The most that any sequence has, in a batch-invariant call.
  int own_slots = 0;  // Enough for the parts of one that fills its table.

  static FlashWork of(const Args& args, int block_rows, int resident_groups, const Queue& queue) {
    const int row_blocks = args.block_count(block_rows);
    FlashWork work{args, block_rows, row_blocks, max_of(resident_groups / row_blocks, 1),
                   reinterpret_cast<float*>(queue.scratch)};
    if (!queue.is_batch_invariant) return work;
    constexpr int kSequenceRows = 1024;  // Of partial results.
    work.own_parts = min_of(ceil_div(kSequenceRows, max_of(args.sequence_rows(), 16)), work.workers);
    work.own_slots = min_of(work.own_parts, max_of(ceil_div(args.keys.capacity, work.own_part_keys(0)), 1));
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
  FERRULE_HOST_INLINE int own_part_keys(int length) const {
    return round_up(max_of(ceil_div(length, own_parts), 256 + 8 * min_of(args.sequence_rows(), 128)),
                    PlanArgs::kTileKeys);
  }

  template <class Simt, class Visit>
  FERRULE_INLINE void for_each_block(const Simt& simt, const Visit& visit) const {
    const int worker = static_cast<int>(simt.group()) / row_blocks;
    const int first_row = args.first_row(static_cast<int>(simt.group()) - worker * row_blocks, block_rows);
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
      const int first_key = block.keys.begin;
      const int length = block.keys.end - first_key;
      if (own_slots > 0) {
        const int size = own_part_keys(length);
        if (part > 0 && int64_t{part} * size >= length) continue;
        block.keys = {first_key + part * size, first_key + part * size + min_of(size, length - part * size)};
        if (length > size) block.slot = static_cast<int>(sequence * own_slots + part);
      } else if (share.whole == 0) {
        const Tiles tiles = tiles_of(sequence, share);
        const int64_t tile = begin - tiles.begin;
        const bool ends_here = tiles.end <= begin + share.tiles;
        if (tile + share.tiles <= 0 || tiles.end <= begin) return;
        // The last part goes to the sequence's true end, so a plan made for other lengths misses no key.
        block.keys = {first_key + key_of(tile, length),
                      first_key + (ends_here ? length : key_of(tile + share.tiles, length))};
        if (tile > 0 || !ends_here) block.slot = 2 * worker + (tile > 0 ? 0 : 1);
      }
      if constexpr (Args::kHasOptions) block.keys = args.keys_in_sight(block);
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
    if (keys.are_pages_checked) return block.is_bad;
    const int end = block.keys.begin < block.keys.end ? keys.column(block.keys.end - 1) + 1 : 0;
    uint32_t found = block.is_bad ? 1 : 0;
    for (int column = keys.column(block.keys.begin) + simt.lane(); column < end; column += Simt::kLanes)
      found |= keys.exists(keys.page(block.source, column)) ? 0 : 1;
    return simt.max_over_lanes(found) != 0;
  }

  /// What turns a row's accumulators into its results. A sink joins the softmax only when that is whole.
  template <class Simt>
  FERRULE_INLINE float result_factor([[maybe_unused]] const Simt& simt, [[maybe_unused]] const QueryBlock& block,
                                     [[maybe_unused]] int index, const SoftmaxEnd& end) const {
    float factor = end.factor * args.value_scale();
    if constexpr (Args::kHasOptions) {
      if (block.slot < 0) factor *= args.share_beside_sink(simt, block.row(min_of(index, block.rows - 1)), end.lse);
    }
    return factor;
  }

  FERRULE_INLINE DType out_dtype(const QueryBlock& block) const {
    return block.slot < 0 ? args.out.dtype : DType::kFloat32;
  }
  FERRULE_INLINE uint8_t* out(const QueryBlock& block, int index) const {
    if (block.slot < 0) return args.out.row(block.row(index));
    return reinterpret_cast<uint8_t*>(partial(block.slot, block.row(index) - block.source * args.sequence_rows()));
  }
  FERRULE_INLINE float& lse(const QueryBlock& block, int index) const {
    return block.slot < 0 ? *args.lse.template row<float>(block.row(index))
                          : reinterpret_cast<float*>(out(block, index))[pitch() - 1];
  }
};

}  // namespace ferrule::simt
