// MLA and paged attention on 16 x 16 matrix tiles: flash attention for 16-bit operands whose widths are multiples
// of 16.
//
// Tile: 16 to 64 queries by 32 keys, for a work-group (block) of 16 sub-groups (warps).
//
// Pipeline: one stage in local (shared) memory. For each tile of keys the work-group loads, computes QK^T with split-K
// among its sub-groups, takes the online softmax and accumulates PV, with a barrier after each phase.
#pragma once

#include "backends/simt/mla/merge_shares.h"
#include "backends/simt/primitives/tile.h"

namespace ferrule::simt {

/// A work-group's shape and its local memory, in bytes.
struct FlashLayout {
  static constexpr int kSide = kTileSide;
  static constexpr int kKeys = 32;
  static constexpr int kSubGroups = 16;
  static constexpr int kTilesEach = 2;  // A sub-group's tiles of accumulators.

  int rows = 0;    // 0 if the arguments do not fit.
  int splits = 0;  // Split-K: the sub-groups that share the channels of one tile of scores.
  int keys = 0, values = 0, scores = 0, probabilities = 0, softmax = 0, bytes = 0;

  static bool is_aligned(const MlaDecodeArgs& args) { return args.keys.cache.aligned_to(16); }
  static bool is_aligned(const MlaPrefillArgs& args) { return args.k.aligned_to(16) && args.v.aligned_to(16); }
  static bool is_aligned(const PagedFlashArgs& args) {
    return args.keys.cache.aligned_to(16) && args.values.aligned_to(16) &&
           (args.key_head_pitch | args.value_head_pitch) % 16 == 0;
  }
  static int most_rows(const PagedFlashArgs& args) { return args.head_rows(); }
  static int most_rows(const MlaDecodeArgs& args) { return args.sequence_rows(); }
  static int most_rows(const MlaPrefillArgs& args) { return args.queries.tokens; }

  /// Operands have the result's type, which holds every FP8 value too.
  template <class Args>
  static FlashLayout of(const Args& args, const Limits& limits) {
    const auto depth = static_cast<int>(args.q.width);
    const auto width = static_cast<int>(args.out.width);
    const bool is_operand = args.key_dtype() == args.out.dtype || args.key_dtype() == DType::kFloat8E4M3;
    if (args.out.dtype == DType::kFloat32 || !is_operand || depth % kSide != 0 || width % kSide != 0 ||
        !args.q.aligned_to(16) || !is_aligned(args))
      return {};
    for (int rows = 4 * kSide; rows >= kSide; rows /= 2) {
      if (rows * width > kSubGroups * kTilesEach * kSide * kSide || (rows > kSide && rows / 2 >= most_rows(args)))
        continue;
      for (int splits = kSubGroups * kSide * kSide / (rows * kKeys); splits > 0; splits /= 2) {
        FlashLayout layout{rows, splits, 2 * rows * (depth + kPack)};
        const int keys_end = layout.keys + 2 * kKeys * (depth + kPack);
        layout.values = Args::kKeysHoldValues ? layout.keys : keys_end;
        layout.scores = keys_end + (Args::kKeysHoldValues ? 0 : 2 * kKeys * (width + kPack));
        layout.probabilities = layout.scores + 4 * max_of(splits * rows * kKeys, kSubGroups * kTileRoom);
        layout.softmax = layout.probabilities + 2 * rows * kKeys;
        layout.bytes = layout.softmax + 3 * 4 * rows;
        if (layout.bytes <= limits.local_bytes && kSubGroups * 32 <= limits.max_threads) return layout;
      }
    }
    return {};
  }
};

template <class Simt, class Tile, class Args>
struct FlashTiles {
  using T = typename Tile::Value;
  static constexpr int kSide = FlashLayout::kSide;
  static constexpr int kKeys = FlashLayout::kKeys;
  static constexpr int kMaxThreads = FlashLayout::kSubGroups * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr bool kNeedsRegisters = true;  // Left to choose, Intel's compiler takes few and spills.
  static constexpr int kRowLanes = 8;

  FlashWork<Args> work;
  FlashLayout layout;

  static FlashWork<Args> work_for(const Args& args, const Queue& queue) {
    return FlashWork<Args>::of(args, FlashLayout::of(args, Simt::limits(queue)).rows, 2 * Simt::limits(queue).cores,
                               queue);
  }

  static void launch(const FlashWork<Args>& work, const Queue& queue) {
    const FlashLayout layout = FlashLayout::of(work.args, Simt::limits(queue));
    Simt::launch(queue, {work.groups(), kMaxThreads, layout.bytes}, FlashTiles{work, layout});
  }

  struct Softmax {
    float largest;
    float total;
    float factor;
  };

  template <class Item>
  static FERRULE_INLINE Item* local(const Simt& simt, int offset) {
    return reinterpret_cast<Item*>(simt.local() + offset);
  }
  FERRULE_INLINE int depth() const { return static_cast<int>(work.args.q.width); }
  FERRULE_INLINE int width() const { return static_cast<int>(work.args.out.width); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    work.for_each_block(simt, [&](const QueryBlock& block) FERRULE_INLINE_LAMBDA { attend(simt, block); });
  }

  template <class Row>
  static FERRULE_INLINE void load(const Simt& simt, T* to, int rows, int width, DType dtype, const Row& row_of) {
    FERRULE_NO_UNROLL
    for (int row = simt.thread() / kRowLanes; row < rows; row += kMaxThreads / kRowLanes) {
      const uint8_t* from = row_of(row);
      FERRULE_NO_UNROLL
      for (int at = simt.thread() % kRowLanes * kPack; at < width; at += kRowLanes * kPack)
        copy_as_operand(simt, to + row * (width + kPack) + at, from, dtype, at);
    }
  }

  /// Calls `visit(tile, first row, first channel)` for the sub-group's tiles of the results.
  template <class Visit>
  FERRULE_INLINE void for_each_tile(const Simt& simt, Tile* tiles, const Visit& visit) const {
    FERRULE_UNROLL
    for (int i = 0; i < FlashLayout::kTilesEach; ++i) {
      const int place = (simt.sub_group() + i * FlashLayout::kSubGroups) * kSide;
      if (place < layout.rows / kSide * width()) visit(tiles[i], place / width() * kSide, place % width());
    }
  }

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block) const {
    const Args& args = work.args;
    auto* softmax = local<Softmax>(simt, layout.softmax);
    if (simt.thread() < layout.rows) softmax[simt.thread()] = {no_score(), 0.0F, 0.0F};
    load(simt, local<T>(simt, 0), layout.rows, depth(), args.q.dtype,
         [&](int row) FERRULE_INLINE_LAMBDA { return args.q.row(block.row(min_of(row, block.rows - 1))); });
    Tile results[] = {Tile(simt), Tile(simt)};
    const int value_pitch = (Args::kKeysHoldValues ? depth() : width()) + kPack;

    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += kKeys) {
      // Repeat the last key, since the slots after it may hold NaN.
      const auto key_of = [&](int row) FERRULE_INLINE_LAMBDA { return min_of(first + row, block.keys.end - 1); };
      load(simt, local<T>(simt, layout.keys), kKeys, depth(), args.key_dtype(),
           [&](int row) FERRULE_INLINE_LAMBDA { return args.key(block, key_of(row)); });
      if constexpr (!Args::kKeysHoldValues)
        load(simt, local<T>(simt, layout.values), kKeys, width(), args.key_dtype(),
             [&](int row) FERRULE_INLINE_LAMBDA { return args.value(block, key_of(row)); });
      settle(simt);
      multiply_keys(simt);
      simt.barrier();
      to_probabilities(simt, block, first);
      simt.barrier();
      for_each_tile(simt, results, [&](Tile& tile, int top, int channel) FERRULE_INLINE_LAMBDA {
        tile.for_each(
            simt, [&](float& sum, int row, int /*column*/) FERRULE_INLINE_LAMBDA { sum *= softmax[top + row].factor; });
        tile.template add<false>(simt, {local<T>(simt, layout.probabilities) + top * kKeys, kKeys, kSide},
                                 {local<T>(simt, layout.values) + channel, value_pitch, kSide * value_pitch},
                                 kKeys / kSide,
                                 {local<float>(simt, layout.scores) + simt.sub_group() * kTileRoom, kSide});
      });
      simt.barrier();
    }
    finish(simt, block, results);
  }

  FERRULE_INLINE void multiply_keys(const Simt& simt) const {
    const int tiles = layout.rows / kSide * (kKeys / kSide);
    const int split = simt.sub_group() / tiles;
    if (split >= layout.splits) return;
    const int top = simt.sub_group() % tiles / (kKeys / kSide) * kSide;
    const int key = simt.sub_group() % (kKeys / kSide) * kSide;
    const int pitch = depth() + kPack;
    const int step = layout.splits * kSide;
    float* scores = local<float>(simt, layout.scores) + (split * layout.rows + top) * kKeys + key;
    Tile tile(simt);
    tile.template add<true>(simt, {local<T>(simt, 0) + top * pitch + split * kSide, pitch, step},
                            {local<T>(simt, layout.keys) + key * pitch + split * kSide, pitch, step},
                            ceil_div(depth() - split * kSide, step), {scores, kKeys});
    tile.for_each(simt,
                  [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA { scores[row * kKeys + column] = sum; });
  }

  FERRULE_INLINE void to_probabilities(const Simt& simt, const QueryBlock& block, int first) const {
    constexpr int kEach = kKeys / kRowLanes;
    const int key = simt.thread() % kRowLanes * kEach;
    FERRULE_NO_UNROLL
    for (int row = simt.thread() / kRowLanes; row < layout.rows; row += kMaxThreads / kRowLanes) {
      Softmax& softmax = local<Softmax>(simt, layout.softmax)[row];
      const Softmax before = softmax;
      Array<float, kEach> scores{};
      for (int split = 0; split < layout.splits; ++split)
        scores = scores + Stored<float, kEach>::load(
                              simt, local<float>(simt, layout.scores) + (split * layout.rows + row) * kKeys + key)
                              .values();
      const int seen = block.end_of(row) - first - key;
      float largest = before.largest;
      FERRULE_UNROLL
      for (int i = 0; i < kEach; ++i) {
        scores[i] = i < seen ? flash_score(simt, work.args, block, row, first + key + i, scores[i]) : no_score();
        largest = simt.max(largest, scores[i]);
      }
      FERRULE_UNROLL
      for (int distance = kRowLanes / 2; distance > 0; distance /= 2)
        largest = simt.max(largest, simt.shuffle_xor(largest, distance));
      float total = 0;
      FERRULE_UNROLL
      for (int i = 0; i < kEach; ++i) {
        const float probability = simt.exp2(scores[i] - score_base(largest));
        local<T>(simt, layout.probabilities)[row * kKeys + key + i] = round_to<T>(probability);
        total += probability;
      }
      total = sum_over_lanes(simt, total, kRowLanes);
      const float factor = simt.exp2(before.largest - score_base(largest));
      simt.sub_group_barrier();
      if (key == 0) softmax = {largest, simt.fma(before.total, factor, total), factor};
    }
  }

  FERRULE_INLINE void finish(const Simt& simt, const QueryBlock& block, Tile* results) const {
    auto* softmax = local<Softmax>(simt, layout.softmax);
    const bool is_bad = work.is_bad(simt, block);
    if (const int row = simt.thread(); row < block.rows) {
      const auto end = SoftmaxEnd::of(softmax[row].largest, softmax[row].total, simt.log2(softmax[row].total), is_bad);
      softmax[row].factor = work.result_factor(simt, block, row, end);
      work.lse(block, row) = end.lse;
    }
    settle(simt);
    for_each_tile(simt, results, [&](Tile& tile, int top, int channel) FERRULE_INLINE_LAMBDA {
      tile.for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
        if (top + row >= block.rows) return;
        uint8_t* out = work.out(block, top + row);
        const float result = sum * softmax[top + row].factor;
        if (block.slot < 0) {
          reinterpret_cast<T*>(out)[channel + column] = round_to<T>(result);
        } else {
          reinterpret_cast<float*>(out)[channel + column] = result;
        }
      });
    });
    simt.barrier();
  }
};

}  // namespace ferrule::simt
