// Grouped-query attention (GQA) for many queries: flash attention with a query in each SIMD lane. See query_lanes.h.
#pragma once

#include "backends/cpu/attention/query_lanes.h"
#include "backends/cpu/parallel.h"
#include "kernel/host.h"

namespace ferrule::cpu {

template <class Simd, class T>
class PrefillAttention {
 public:
  /// With fewer queries, the empty lanes cost more than the decode kernel's sums across lanes.
  static bool suits(const AttentionArgs& args, const Queue& queue) {
    return args.sequence_tokens > (queue.is_batch_invariant ? AttentionArgs::kFewTokens : 1) &&
           2 * args.sequence_tokens * args.group >= kWidth;
  }

  static void run(const AttentionArgs& args, const Queue& queue) {
    check_lengths(args);
    const int64_t blocks = ceil_div(args.sequence_tokens * args.group, kWidth);
    const int64_t count = args.tokens / args.sequence_tokens * args.key_heads * blocks;
    parallel_for(queue, count, (min_of(args.window, args.capacity) + 8) * args.q.width * 8,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t index = begin; index < end; ++index) {
                     // The last query blocks see the most keys. They go first, so that the short ones even out the
                     // threads.
                     PrefillAttention(args, index / blocks, (blocks - 1 - index % blocks) * kWidth).attend();
                   }
                 });
  }

 private:
  using Lanes = QueryLanes<Simd>;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kTileKeys = Lanes::kTileKeys;
  static constexpr int kMaxSize = AttentionArgs::kMaxHeadSize;

  /// The adjacent lanes that hold heads of one token.
  struct Token {
    KeyRange range;
    const uint8_t* mask;
    uint32_t lanes;
  };

  PrefillAttention(const AttentionArgs& args, int64_t cache_head, int64_t first_query)
      : args_(args),
        width_(args.q.width),
        lanes_(min_of<int64_t>(kWidth, args.sequence_tokens * args.group - first_query)) {
    const int64_t first_token = cache_head / args.key_heads * args.sequence_tokens;
    const int64_t key_head = cache_head % args.key_heads;
    keys_ = args.first_slot(args.keys, first_token, key_head);
    values_ = args.first_slot(args.values, first_token, key_head);
    queries_.start(lines_, width_, width_, static_cast<int>(lanes_), buffer_, [&](int lane, float* query) {
      const int64_t token = first_token + (first_query + lane) / args.group;
      const int64_t head = (first_query + lane) % args.group;
      if (lane == 0 || head == 0)
        tokens_[token_count_++] = {args.visible(token), args.mask.exists() ? args.mask.row(token) : nullptr, 0};
      tokens_[token_count_ - 1].lanes |= 1U << lane;
      out_rows_[lane] = args.first_row(token, key_head) + head;
      convert<Simd>(query, args.q.row<T>(out_rows_[lane]), width_);
    });
  }

  void attend() {
    const KeyRange first = tokens_[0].range;
    const KeyRange last = tokens_[token_count_ - 1].range;
    for (int key = first.begin; key < last.end;) {
      int count = 0;
      for (; key < last.end && count < kTileKeys; ++key) {
        tile_keys_[count] = key;
        seers_[count] = !args_.mask.exists() && key >= last.begin && key < first.end ? Lanes::kAllLanes : seers_of(key);
        count += seers_[count] != 0 ? 1 : 0;
      }
      if (count > 0) add_tile(count);
    }
    for (int lane = 0; lane < lanes_; ++lane) {
      const float total = with_sink<Simd>(args_, out_rows_[lane], queries_.largest(lane), queries_.total(lane));
      queries_.read_sums(buffer_, lane, inverse_total(total));
      convert<Simd>(args_.out.row<T>(out_rows_[lane]), buffer_, width_);
    }
  }

  uint32_t seers_of(int key) const {
    uint32_t lanes = 0;
    for (int i = 0; i < token_count_; ++i) {
      const Token& token = tokens_[i];
      const bool sees =
          key >= token.range.begin && key < token.range.end && (token.mask == nullptr || token.mask[key] != 0);
      lanes |= sees ? token.lanes : 0;
    }
    return lanes;
  }

  /// The tile's keys or values as floats. Adjacent fp32 rows are used in place, and others are converted.
  FloatTile floats_of(const uint8_t* slots, int64_t pitch, int count) {
    if (std::is_same_v<T, float> && tile_keys_[count - 1] - tile_keys_[0] == count - 1)
      return {reinterpret_cast<const float*>(slots + tile_keys_[0] * pitch), pitch / int64_t{sizeof(float)}};
    for (int i = 0; i < count; ++i)
      convert<Simd>(buffer_ + i * width_, reinterpret_cast<const T*>(slots + tile_keys_[i] * pitch), width_);
    return {buffer_, width_};
  }

  void add_tile(int count) {
    typename Lanes::Line probabilities[kTileKeys];
    queries_.weigh_keys(probabilities, floats_of(keys_, args_.keys.pitches[0], count), count, seers_,
                        [&](auto products) FERRULE_INLINE_LAMBDA { return scores_of<Simd>(args_, products); });
    queries_.add_values(probabilities, floats_of(values_, args_.values.pitches[0], count), count);
  }

  typename Lanes::Line lines_[2 * kMaxSize];
  Lanes queries_;
  float buffer_[kTileKeys * kMaxSize];
  const AttentionArgs& args_;
  int64_t width_;
  int64_t lanes_;
  const uint8_t* keys_;
  const uint8_t* values_;
  int64_t out_rows_[kWidth];
  Token tokens_[kWidth];
  int token_count_ = 0;
  int tile_keys_[kTileKeys];
  uint32_t seers_[kTileKeys];  // The lanes that see each of those keys.
};

}  // namespace ferrule::cpu
