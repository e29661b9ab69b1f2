// DeepSeek's lightning indexer, in fp32.
//
// Tile: all heads of one token, one in each SIMD lane, by 48 keys, through float_microkernel.h. Radix select then finds
// the token's best keys.
#pragma once

#include "backends/cpu/gemm/float_microkernel.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/values.h"
#include "kernel/mla_host.h"

namespace ferrule::cpu {

template <class Simd>
class Indexer {
 public:
  static void run(const IndexerArgs& args, const Queue& queue) {
    check_indices(args.keys);
    const auto scores_of = [&](int64_t index) {
      return reinterpret_cast<float*>(queue.scratch) + index * args.keys.capacity;
    };
    for (int64_t first = 0; first < args.out.count; first += args.batch()) {
      const int64_t tokens = min_of(args.batch(), args.out.count - first);
      int longest = 0;
      for (int64_t token = first; token < first + tokens; ++token) longest = max_of(longest, args.visible(token));
      const int parts = longest > args.out.width ? ceil_div(longest, kPartKeys) : 0;
      parallel_for(queue, tokens * parts, int64_t{kPartKeys} * args.q.width * args.heads() / 4,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t piece = begin; piece < end; ++piece) {
                       const int visible = args.visible(first + piece / parts);
                       const auto key = static_cast<int>(piece % parts) * kPartKeys;
                       if (visible > args.out.width && key < visible)
                         Indexer(args, first + piece / parts)
                             .score(scores_of(piece / parts), key, key + min_of(kPartKeys, visible - key));
                     }
                   });
      parallel_for(queue, tokens, 32 * (longest + args.out.width), [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) select(args, first + index, scores_of(index));
      });
    }
  }

 private:
  using Panel = FloatPanel<Simd>;
  using Line = typename Panel::Line;
  static constexpr int kWidth = Panel::kWidth;
  static constexpr int kTileKeys = 8 * Panel::kRows;
  static constexpr int kPartKeys = 16 * kTileKeys;
  static constexpr int kMaxGroups = IndexerArgs::kMaxHeads / kWidth;

  /// Lanes past the last head repeat it, with a weight of 0.
  Indexer(const IndexerArgs& args, int64_t token)
      : args_(args), token_(token), pitch_(round_up(args.q.width, 16) | 16), groups_(ceil_div(args.heads(), kWidth)) {
    memset(static_cast<void*>(weights_), 0, sizeof(weights_));
    read_values<Simd>(weights_[0].lanes(), args.weights.row(token), args.weights.dtype, args.heads(), 1);
    memset(buffer_, 0, kWidth * pitch_ * sizeof(float));
    for (int group = 0; group < groups_; ++group) {
      const uint8_t* rows[kWidth];
      for (int lane = 0; lane < kWidth; ++lane) {
        const int64_t row = token * args.heads() + min_of(group * kWidth + lane, args.heads() - 1);
        read_values<Simd>(buffer_ + lane * pitch_, args.q.row(row), args.q.dtype, args.q.width, 1);
        rows[lane] = reinterpret_cast<const uint8_t*>(buffer_ + lane * pitch_);
      }
      Panel::transpose(queries_[group], rows, args.q.width);
    }
  }

  void score(float* scores, int begin, int end) {
    const PagedKeys& keys = args_.keys;
    for (int first = begin; first < end; first += kTileKeys) {
      const int count = min_of(kTileKeys, end - first);
      for (int i = 0; i < count; ++i)
        read_values<Simd>(buffer_ + i * pitch_, keys.row(args_.sequence(token_), first + i), keys.cache.dtype,
                          args_.q.width, scale_or_one(keys.cache.scale));
      typename Simd::Floats totals[kTileKeys] = {};
      for (int group = 0; group < groups_; ++group) {
        Line products[kTileKeys] = {};
        Panel::multiply(
            products, queries_[group], args_.q.width, [&](int64_t key) { return buffer_ + key * pitch_; }, 1, 0, count);
        for (int i = 0; i < count * Panel::kVectors; ++i) {
          const auto product = products[i / Panel::kVectors].vectors[i % Panel::kVectors];
          auto& total = totals[i / Panel::kVectors];
          total = Simd::fma(product < 0 ? 0.0F : product, weights_[group].vectors[i % Panel::kVectors], total);
        }
      }
      for (int i = 0; i < count; ++i) scores[first + i] = Simd::sum(totals[i]);
    }
  }

  static void select(const IndexerArgs& args, int64_t token, const float* scores) {
    const int visible = args.visible(token);
    const bool keeps_all = visible <= args.out.width;
    RadixSelect last{static_cast<int>(args.out.width)};
    while (!keeps_all && !last.is_done()) {
      int counts[RadixSelect::kDigits + 1] = {};
      for (int key = 0; key < visible; ++key) ++counts[last.digit(rank_of(scores[key])) + 1];
      int digit = RadixSelect::kDigits - 1;
      int above = 0;
      for (; above + counts[digit + 1] < last.left; --digit) above += counts[digit + 1];
      last.take(digit, above);
    }
    auto* out = args.out.row<int32_t>(token);
    int place = 0;
    for (int key = 0; key < visible; ++key) {
      if (keeps_all || rank_of(scores[key]) > last.prefix || (rank_of(scores[key]) == last.prefix && last.left-- > 0))
        out[place++] = args.slot(token, key);
    }
    for (; place < args.out.width; ++place) out[place] = -1;
  }

  Line queries_[kMaxGroups][IndexerArgs::kMaxWidth];
  Line weights_[kMaxGroups];
  float buffer_[kTileKeys * (IndexerArgs::kMaxWidth + 16)];
  const IndexerArgs& args_;
  int64_t token_;
  int64_t pitch_;
  int groups_;
};

}  // namespace ferrule::cpu
