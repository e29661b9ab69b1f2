// Flash attention for one block of MLA queries, with all of its state on the thread's stack.
#pragma once

#include <cmath>

#include "backends/cpu/attention/query_lanes.h"
#include "backends/cpu/mla/cache.h"

namespace ferrule::cpu {

/// Up to 8 groups of queries, each across the lanes. They share each tile of keys once it is converted to fp32.
template <class Simd, class Args, int kWidth = FloatPanel<Simd>::kWidth>
class BlockAttention {
 public:
  static int most_rows(const Args& args) {
    return Lanes::kWidth *
           static_cast<int>(min_of<int64_t>(kMaxGroups, kLines / Lanes::lines_for(args.q.width, args.out.width)));
  }

  BlockAttention(const Args& args, const QueryBlock& block)
      : args_(args), block_(block), group_count_(ceil_div(block.rows, Lanes::kWidth)) {
    static_assert(sizeof(BlockAttention) <= 768 << 10, "threads.h asks for 1 MiB of stack");
    for (int group = 0; group < group_count_; ++group) {
      const int first = group * Lanes::kWidth;
      groups_[group].start(lines_ + group * Lanes::lines_for(args.q.width, args.out.width), args.q.width,
                           args.out.width, block.rows - first, buffer_, [&](int lane, float* query) {
                             read_values<Simd>(query, args.q.row(block.row(first + lane)), args.q.dtype, args.q.width,
                                               1);
                           });
    }
    for (int key = block.keys.begin; key < block.keys.end; key += Lanes::kTileKeys)
      add_tile(key, min_of(Lanes::kTileKeys, block.keys.end - key));
  }

  void store(const Rows& out, const Rows& lse, int64_t first_row) {
    for (int index = 0; index < block_.rows; ++index) {
      Lanes& group = groups_[index / Lanes::kWidth];
      const int lane = index % Lanes::kWidth;
      const auto end = SoftmaxEnd::of(group.largest(lane), group.total(lane), log2f(group.total(lane)), false);
      const int64_t row = first_row + index * block_.row_step;
      group.read_sums(buffer_, lane, end.factor);
      write_values<Simd>(out.row(row), out.dtype, reinterpret_cast<const uint8_t*>(buffer_), DType::kFloat32, out.width,
                         args_.value_scale());
      *lse.row<float>(row) = end.lse;
    }
  }

 private:
  using Lanes = QueryLanes<Simd, kWidth>;
  static constexpr int kMaxGroups = 8;
  static constexpr int kLines = 2 * FlashArgs::kMaxWidth;
  static constexpr int kRowsAhead = 4;

  template <class Row>
  FloatTile convert_tile(int first, int count, int64_t width, const Row& row) {
    // PV walks down the rows. A pitch that is a power of two would put them all in a few sets of the cache.
    const int64_t pitch = round_up(width, 16) | 16;
    for (int i = 0; i < count; ++i) {
      const uint8_t* ahead = row(min_of(first + i + kRowsAhead, block_.keys.end - 1));
      for (int64_t line = 0; line < width * size_of(args_.key_dtype()); line += kCacheLine) prefetch(ahead, line);
      read_values<Simd>(buffer_ + i * pitch, row(first + i), args_.key_dtype(), width, 1);
    }
    return {buffer_, pitch};
  }

  void add_tile(int first, int count) {
    FloatTile tile = convert_tile(first, count, args_.q.width, [&](int key) { return args_.key(block_, key); });
    const float scale = args_.score_scale();
    int counts[kMaxGroups];
    for (int group = 0; group < group_count_; ++group) {
      const int first_row = group * Lanes::kWidth;
      const int lanes = min_of(Lanes::kWidth, block_.rows - first_row);
      counts[group] = min_of(count, block_.end_of(first_row + lanes - 1) - first);
      uint32_t seers[Lanes::kTileKeys];
      uint32_t seeing = Lanes::kAllLanes;
      for (int key = 0, lane = 0, end = block_.end_of(first_row); key < counts[group]; ++key) {
        for (; end <= first + key; end = block_.end_of(first_row + ++lane)) seeing <<= 1;
        seers[key] = seeing;
      }
      if (counts[group] > 0)
        groups_[group].weigh_keys(probabilities_[group], tile, counts[group], seers,
                                  [&](auto products) FERRULE_INLINE_LAMBDA { return products * scale; });
    }
    if (!Args::kKeysHoldValues)
      tile = convert_tile(first, count, args_.out.width, [&](int key) { return args_.value(block_, key); });
    for (int group = 0; group < group_count_; ++group) {
      if (counts[group] > 0) groups_[group].add_values(probabilities_[group], tile, counts[group]);
    }
  }

  typename Lanes::Line lines_[kLines];
  typename Lanes::Line probabilities_[kMaxGroups][Lanes::kTileKeys];
  Lanes groups_[kMaxGroups];
  float buffer_[Lanes::kTileKeys * (FlashArgs::kMaxWidth + 16)];
  const Args& args_;
  const QueryBlock& block_;
  int group_count_;
};

}  // namespace ferrule::cpu
