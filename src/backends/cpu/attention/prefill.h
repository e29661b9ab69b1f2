// Grouped-query attention (GQA) for many queries: flash attention with a query in each SIMD lane. See query_lanes.h.
#pragma once

#include "backends/cpu/attention/query_lanes.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/values.h"
#include "kernel/attention_host.h"

namespace ferrule::cpu {

template <class Simd, int kQueries = FloatPanel<Simd>::kWidth>
class PrefillAttention {
 public:
  /// With fewer queries, the empty lanes cost more than the decode kernel's sums across lanes.
  static bool suits(const AttentionArgs& args, const Queue& queue) {
    return args.sequence_tokens > (queue.is_batch_invariant ? AttentionArgs::kFewTokens : 1) &&
           2 * args.sequence_tokens * args.group >= kWidth;
  }

  static void run(const HostAttention& args, const Queue& queue) {
    // AVX-512 has the registers for twice the queries, which then share the loads and conversions of each key.
    if constexpr (Simd::kLanes == 16 && kWidth == 32) {
      if (args.sequence_tokens * args.group >= 8 * kWidth) return PrefillAttention<Simd, 2 * kWidth>::run(args, queue);
    }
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
  using Lanes = QueryLanes<Simd, kQueries>;
  using Mask = typename Lanes::Mask;
  static constexpr int kWidth = Lanes::kWidth;
  static constexpr int kTileKeys = Lanes::kTileKeys;
  static constexpr int kMaxSize = AttentionArgs::kMaxHeadSize;

  /// The adjacent lanes that hold heads of one token.
  struct Token {
    KeyRange range;
    const uint8_t* mask;
    Mask lanes;
  };

  PrefillAttention(const HostAttention& args, int64_t cache_head, int64_t first_query)
      : args_(args),
        width_(args.q.width),
        lanes_(min_of<int64_t>(kWidth, args.sequence_tokens * args.group - first_query)),
        cache_(args, cache_head / args.key_heads * args.sequence_tokens, cache_head % args.key_heads) {
    const int64_t first_token = cache_head / args.key_heads * args.sequence_tokens;
    const int64_t key_head = cache_head % args.key_heads;
    queries_.start(lines_, width_, width_, static_cast<int>(lanes_), buffer_, [&](int lane, float* query) {
      const int64_t token = first_token + (first_query + lane) / args.group;
      const int64_t head = (first_query + lane) % args.group;
      if (lane == 0 || head == 0)
        tokens_[token_count_++] = {args.visible(token), args.mask.exists() ? args.mask.row(token) : nullptr, 0};
      tokens_[token_count_ - 1].lanes |= Mask{1} << lane;
      out_rows_[lane] = args.first_row(token, key_head) + head;
      read_values<Simd>(query, args.q.row(out_rows_[lane]), args.q.dtype, width_, 1);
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
      write_values<Simd>(args_.out.row(out_rows_[lane]), args_.out.dtype, reinterpret_cast<const uint8_t*>(buffer_),
                         DType::kFloat32, width_, args_.value_scale);
    }
  }

  Mask seers_of(int key) const {
    Mask lanes = 0;
    for (int i = 0; i < token_count_; ++i) {
      const Token& token = tokens_[i];
      const bool sees =
          key >= token.range.begin && key < token.range.end && (token.mask == nullptr || token.mask[key] != 0);
      lanes |= sees ? token.lanes : 0;
    }
    return lanes;
  }

  /// The tile's keys or values as floats. Adjacent fp32 rows are used in place, and others are converted.
  FloatTile floats_of(const uint8_t* CacheHead::Slot::* row, int64_t pitch, int count) {
    const DType dtype = args_.keys.dtype;
    if (dtype == DType::kFloat32 && args_.paged == nullptr && tile_keys_[count - 1] - tile_keys_[0] == count - 1)
      return {reinterpret_cast<const float*>(slots_[0].*row), pitch / int64_t{sizeof(float)}};
    const int64_t width = width_;
    visit_value_type(dtype, [&]<class T>(T) {
      for (int key = 0; key < count; ++key) {
        const auto* values = reinterpret_cast<const T*>(slots_[key].*row);
        float* to = buffer_ + key * width;
        for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
          store_some<Simd>(to + i, lanes, load_values<Simd>(values + i, lanes));
        });
      }
    });
    return {buffer_, width};
  }

  void add_tile(int count) {
    cache_.find(slots_, tile_keys_, count);
    typename Lanes::Line probabilities[kTileKeys];
    queries_.weigh_keys(probabilities, floats_of(&CacheHead::Slot::key, cache_.key_pitch, count), count, seers_,
                        [&](auto products) FERRULE_INLINE_LAMBDA { return scores_of<Simd>(args_, products); });
    queries_.add_values(probabilities, floats_of(&CacheHead::Slot::value, cache_.value_pitch, count), count);
  }

  typename Lanes::Line lines_[2 * kMaxSize];
  Lanes queries_;
  alignas(kCacheLine) float buffer_[max_of(kTileKeys, kWidth) * kMaxSize];
  const HostAttention& args_;
  int64_t width_;
  int64_t lanes_;
  CacheHead cache_;
  int64_t out_rows_[kWidth];
  Token tokens_[kWidth];
  int token_count_ = 0;
  int tile_keys_[kTileKeys];
  CacheHead::Slot slots_[kTileKeys];
  Mask seers_[kTileKeys];  // The lanes that see each of those keys.
};

}  // namespace ferrule::cpu
