// Grouped-query attention (GQA) for few queries, with an online softmax and split-KV among the threads.
//
// Tile: up to 4 heads by 32 keys, with channels in the SIMD lanes. The cache streams from memory once for the heads
// that share it.
#pragma once

#include "backends/cpu/attention/softmax.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/values.h"
#include "kernel/attention_host.h"

namespace ferrule::cpu {

/// `T` is the cache's type.
template <class Simd, class T>
class DecodeAttention {
 public:
  /// Enough pieces of work for many threads. The split ignores the number of threads, so the bits do too.
  static KeySplit split_of(const AttentionArgs& args, const Queue& queue) {
    constexpr int64_t kWantedPieces = 24;
    return {static_cast<int>(ceil_div(kWantedPieces, args.planned_tokens(queue.is_batch_invariant) * args.key_heads)),
            static_cast<int>(args.q.width)};
  }

  static void run(const HostAttention& args, const Queue& queue) {
    KeySplit split = split_of(args, queue);
    split.partials = reinterpret_cast<float*>(queue.scratch);
    int longest = 0;
    for (int64_t token = 0; token < args.tokens; ++token)
      longest = max_of(longest, args.visible(token).end - args.visible(token).begin);
    const int parts = longest > split.parts * KeySplit::kStep ? split.parts : split.used({0, longest});
    const int64_t cost = 2 * args.keys.row_bytes() * longest / parts * ceil_div(args.group, 2);

    parallel_for(queue, args.tokens * args.key_heads * parts, cost, [&](int64_t begin, int64_t end) {
      for (int64_t piece = begin; piece < end; ++piece) {
        const Piece place{piece / parts / args.key_heads, piece / parts % args.key_heads,
                          static_cast<int>(piece % parts)};
        if (place.part < split.used(args.visible(place.token))) attend<kMaxHeads>(args, split, place, 0);
      }
    });
    if (split.parts == 1) return;
    parallel_for(queue, args.out.count, parts * args.q.width * 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) merge(args, split, row);
    });
  }

 private:
  using Floats = typename Simd::Floats;
  static constexpr int kMaxHeads = 4;
  static constexpr int kTileKeys = 32;
  static constexpr int kKeysAhead = 8;

  struct Piece {
    int64_t token;
    int64_t key_head;
    int part;
  };

  /// One head's accumulators and softmax so far.
  struct Head {
    alignas(kCacheLine) float query[AttentionArgs::kMaxHeadSize];
    float sums[AttentionArgs::kMaxHeadSize];
    float probabilities[kTileKeys];
    float largest;
    float total;
  };

  template <int kHeads>
  static void attend(const HostAttention& args, const KeySplit& split, const Piece& piece, int64_t first_head) {
    for (; first_head + kHeads <= args.group; first_head += kHeads)
      attend_heads<kHeads>(args, split, piece, first_head);
    if constexpr (kHeads > 1) attend<kHeads - 1>(args, split, piece, first_head);
  }

  template <int kHeads>
  static void attend_heads(const HostAttention& args, const KeySplit& split, const Piece& piece, int64_t first_head) {
    const int64_t width = args.q.width;
    const int64_t first_row = args.first_row(piece.token, piece.key_head) + first_head;
    Head heads[kHeads];
    for (int h = 0; h < kHeads; ++h) {
      read_values<Simd>(heads[h].query, args.q.row(first_row + h), args.q.dtype, width, 1);
      memset(heads[h].sums, 0, round_up(width, Simd::kLanes) * sizeof(float));
      memset(heads[h].probabilities, 0, sizeof(heads[h].probabilities));
      heads[h].largest = no_score();
      heads[h].total = 0;
    }
    const CacheHead cache(args, piece.token, piece.key_head);
    const uint8_t* mask = args.mask.exists() ? args.mask.row(piece.token) : nullptr;
    const KeyRange range = split.part(args.visible(piece.token), piece.part);
    for (int key = range.begin; key < range.end;) {
      const T* tile_values[kTileKeys];
      int count = 0;
      for (; key < range.end && count < kTileKeys; ++key) {
        if (mask != nullptr && mask[key] == 0) continue;
        const auto [key_row, value_row] = cache[key];
        tile_values[count] = reinterpret_cast<const T*>(value_row);
        for (size_t line = 0; line < width * sizeof(T); line += kCacheLine) {
          prefetch(key_row, kKeysAhead * cache.key_pitch + line);
          prefetch(tile_values[count], line);
        }
        multiply_key<kHeads>(heads, reinterpret_cast<const T*>(key_row), width, count++);
      }
      for (Head& head : heads) to_probabilities(args, head, count);
      add_values<kHeads>(heads, tile_values, count, width);
    }
    for (int h = 0; h < kHeads; ++h) {
      if (split.parts == 1) {
        store(args, first_row + h, heads[h].sums, heads[h].largest, heads[h].total);
        continue;
      }
      float* partial = split.partial(first_row + h, piece.part);
      memcpy(partial, heads[h].sums, width * sizeof(float));
      partial[width] = heads[h].largest;
      partial[width + 1] = heads[h].total;
    }
  }

  template <int kHeads>
  static FERRULE_INLINE void multiply_key(Head* heads, const T* key, int64_t width, int place) {
    Floats products[kHeads] = {};
    for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
      const Floats channels = load_values<Simd>(key + i, lanes);
      FERRULE_UNROLL
      for (int h = 0; h < kHeads; ++h)
        products[h] = Simd::fma(channels, load_some<Simd>(heads[h].query + i, lanes), products[h]);
    });
    FERRULE_UNROLL
    for (int h = 0; h < kHeads; ++h) heads[h].probabilities[place] = Simd::sum(products[h]);
  }

  /// Replaces a tile's dot products by probabilities, and rescales the earlier accumulators.
  static void to_probabilities(const HostAttention& args, Head& head, int count) {
    const auto larger = [](Floats a, Floats b) FERRULE_INLINE_LAMBDA { return a < b ? b : a; };
    Floats scores[kTileKeys / Simd::kLanes];
    Floats largest = Simd::splat(head.largest);
    FERRULE_UNROLL
    for (int i = 0; i < kTileKeys / Simd::kLanes; ++i) {
      const Floats all = scores_of<Simd>(args, Simd::load(head.probabilities + i * Simd::kLanes));
      scores[i] = Simd::lane_numbers() + i * Simd::kLanes < count ? all : Simd::splat(no_score());
      largest = larger(largest, scores[i]);
    }
    const float before = head.largest;
    head.largest = Simd::reduce(largest, larger);
    const float base = score_base(head.largest);
    if (head.largest != before) {
      const float factor = exp2<Simd>(before - base);
      head.total *= factor;
      for (int64_t i = 0; i < args.q.width; i += Simd::kLanes)
        Simd::store(head.sums + i, Simd::load(head.sums + i) * factor);
    }
    Floats total{};
    FERRULE_UNROLL
    for (int i = 0; i < kTileKeys / Simd::kLanes; ++i) {
      const Floats probabilities = exp2<Simd>(scores[i] - base);
      Simd::store(head.probabilities + i * Simd::kLanes, probabilities);
      total += probabilities;
    }
    head.total += Simd::sum(total);
  }

  template <int kHeads>
  static FERRULE_INLINE void add_values(Head* heads, const T* const* values, int count, int64_t width) {
    const auto add = [&]<int kVectors>(int64_t at, int64_t lanes) FERRULE_INLINE_LAMBDA {
      Floats sums[kHeads][kVectors] = {};
      for (int key = 0; key < count; ++key) {
        FERRULE_UNROLL
        for (int i = 0; i < kHeads * kVectors; ++i) {
          const Floats channels = load_values<Simd>(values[key] + at + i % kVectors * Simd::kLanes, lanes);
          Floats& sum = sums[i / kVectors][i % kVectors];
          sum = Simd::fma(channels, Simd::splat(heads[i / kVectors].probabilities[key]), sum);
        }
      }
      FERRULE_UNROLL
      for (int i = 0; i < kHeads * kVectors; ++i) {
        float* to = heads[i / kVectors].sums + at + i % kVectors * Simd::kLanes;
        Simd::store(to, Simd::load(to) + sums[i / kVectors][i % kVectors]);
      }
    };
    // Eight accumulators hide the latency of a multiply-add.
    constexpr int kAtOnce = kHeads > 2 ? 2 : 4;
    int64_t at = 0;
    for (; at + kAtOnce * Simd::kLanes <= width; at += kAtOnce * Simd::kLanes)
      add.template operator()<kAtOnce>(at, Simd::kLanes);
    for_each_vector<Simd>(
        at, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA { add.template operator()<1>(i, lanes); });
  }

  static void merge(const HostAttention& args, const KeySplit& split, int64_t row) {
    const int64_t width = args.q.width;
    const int parts = split.used(args.visible(row / args.group / args.key_heads));
    float largest = no_score();
    for (int part = 0; part < parts; ++part) largest = max_of(largest, split.partial(row, part)[width]);
    float sums[AttentionArgs::kMaxHeadSize];
    memset(sums, 0, round_up(width, Simd::kLanes) * sizeof(float));
    float total = 0;
    for (int part = 0; part < parts; ++part) {
      const float* partial = split.partial(row, part);
      const float factor = exp2<Simd>(partial[width] - score_base(largest));
      total += factor * partial[width + 1];
      for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
        Simd::store(sums + i,
                    Simd::fma(load_some<Simd>(partial + i, lanes), Simd::splat(factor), Simd::load(sums + i)));
      });
    }
    store(args, row, sums, largest, total);
  }

  static void store(const HostAttention& args, int64_t row, const float* sums, float largest, float total) {
    const float inverse = inverse_total(with_sink<Simd>(args, row, largest, total));
    write_values<Simd>(args.out.row(row), args.out.dtype, reinterpret_cast<const uint8_t*>(sums), DType::kFloat32,
                       args.q.width, inverse * args.value_scale);
  }
};

}  // namespace ferrule::cpu
