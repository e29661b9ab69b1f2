// Flash attention on AMX for one block of MLA decode queries, in bf16.
//
// Tile: 16 queries by 128 keys. AMX reads each run of 16 keys straight from the cache, for QK^T and for PV. A B operand
// pairs up adjacent values of a row, which for PV are two channels and not two keys. So a probability is paired with a
// zero, once for the even channels and once for the odd. That doubles the products, and saves a copy of the values.
#pragma once

#include <cmath>

#include "backends/cpu/attention/softmax.h"
#include "backends/cpu/gemm/amx_tile_scope.h"
#include "backends/cpu/mla/cache.h"

namespace ferrule::cpu {

/// `Simd` has 16 lanes.
template <class Simd>
class AmxBlockAttention {
 public:
  static bool suits(const MlaDecodeArgs& args) {
    const auto fits = [](DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat8E4M3; };
    return args.out.dtype == DType::kBFloat16 && fits(args.q.dtype) && fits(args.key_dtype()) &&
           args.q.width <= kMaxWidth && args.q.width % kStep == 0 && args.out.width % (2 * kStep) == 0;
  }

  static int most_rows(const MlaDecodeArgs& /*args*/) { return kMaxGroups * kSide; }

  AmxBlockAttention(const MlaDecodeArgs& args, const QueryBlock& block) : args_(args), block_(block) {
    static_assert(sizeof(AmxBlockAttention) <= 768 << 10, "threads.h asks for 1 MiB of stack");
    const int groups = ceil_div(block.rows, kSide);
    for (int group = 0; group < groups; ++group) start(groups_[group], group * kSide);
    const TileScope tiles(64);
    for (int first = block.keys.begin; first < block.keys.end; first += kTileKeys) {
      const int runs = ceil_div(min_of(block.keys.end - first, kTileKeys), kSide);
      for (int run = 0; run < kRuns; ++run) runs_[run] = run < runs ? find_run(run, first + run * kSide) : runs_[0];
      ahead_ = first + kTileKeys;
      ahead_end_ = min_of(ahead_ + kTileKeys, block.keys.end);
      for (int group = 0; group < groups; ++group) {
        for (int run = 0; run < runs; run += 4) multiply_keys(groups_[group], run);
        to_probabilities(groups_[group], first, runs);
        add_values(groups_[group], runs);
      }
    }
  }

  void store(const Rows& out, const Rows& lse, int64_t first_row) const {
    for (int index = 0; index < block_.rows; ++index) {
      const Group& group = groups_[index / kSide];
      const int lane = index % kSide;
      const auto end = SoftmaxEnd::of(group.largest[lane], group.totals[lane], log2f(group.totals[lane]), false);
      float sums[kMaxWidth];
      for (int at = 0; at < out.width; at += kStep) {
        const Floats even = group.sums[at / kSide][lane] * end.factor;
        const Floats odd = group.sums[at / kSide + 1][lane] * end.factor;
        Simd::store(sums + at,
                    Floats{__builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)});
        Simd::store(sums + at + kSide, Floats{__builtin_shufflevector(even, odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                                                                      13, 29, 14, 30, 15, 31)});
      }
      const int64_t row = first_row + index * block_.row_step;
      write_values<Simd>(out.row(row), out.dtype, reinterpret_cast<const uint8_t*>(sums), DType::kFloat32, out.width,
                         args_.value_scale());
      *lse.row<float>(row) = end.lse;
    }
  }

 private:
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Ints = typename Simd::Ints;
  static constexpr int kSide = 16;
  static constexpr int kStep = 2 * kSide;  // The channels in a row of an operand.
  static constexpr int kRuns = 8;
  static constexpr int kTileKeys = kRuns * kSide;
  static constexpr int kMaxGroups = 8;
  static constexpr int kMaxWidth = 576;

  struct Group {
    Words queries[kMaxWidth / 2];           // A line for each two channels, with a query in each lane.
    Floats sums[kMaxWidth / kSide][kSide];  // The even channels of a step, and then its odd ones, for each query.
    Floats largest;
    Floats totals;
    Ints ends;  // Of the keys that each query sees.
  };

  struct Run {
    const uint8_t* first;
    int64_t pitch;
  };

  /// The intrinsics do not tell GCC that they touch memory.
  static FERRULE_INLINE void fence() { asm volatile("" ::: "memory"); }

  /// Lanes past the last query repeat it.
  void start(Group& group, int first_row) {
    const uint8_t* rows[kSide];
    for (int lane = 0; lane < kSide; ++lane) {
      const int index = min_of(first_row + lane, block_.rows - 1);
      read_values<Simd>(gathered_[0][lane], args_.q.row(block_.row(index)), args_.q.dtype, args_.q.width, 1);
      rows[lane] = reinterpret_cast<const uint8_t*>(gathered_[0][lane]);
      group.ends[lane] = block_.end_of(index);
    }
    for (int line = 0; line < args_.q.width / 2; line += 4) {
      const auto lines = Simd::transpose(rows, int64_t{4} * line);
      memcpy(group.queries + line, &lines, sizeof(lines));
    }
    memset(static_cast<void*>(group.sums), 0, args_.out.width * sizeof(Floats));
    group.largest = Simd::splat(no_score());
    group.totals = Floats{};
  }

  /// Keys that are FP8 or unevenly spaced are gathered. The last repeats, since the slots after it may hold NaN.
  Run find_run(int run, int first) {
    const uint8_t* rows[kSide];
    bool is_even = args_.key_dtype() == DType::kBFloat16;
    for (int i = 0; i < kSide; ++i) {
      rows[i] = args_.key(block_, min_of(first + i, block_.keys.end - 1));
      is_even = is_even && (i < 2 || rows[i] - rows[i - 1] == rows[1] - rows[0]);
    }
    if (is_even) return {rows[0], rows[1] - rows[0]};
    for (int i = 0; i < kSide; ++i) read_values<Simd>(gathered_[run][i], rows[i], args_.key_dtype(), args_.q.width, 1);
    return {reinterpret_cast<const uint8_t*>(gathered_[run]), sizeof(gathered_[run][0])};
  }

  /// The next tile is fetched key by key between the products, which would otherwise wait for a full load queue.
  FERRULE_INLINE void prefetch_keys(int count) {
    for (const int end = min_of(ahead_ + count, ahead_end_); ahead_ < end; ++ahead_) {
      const uint8_t* row = args_.key(block_, ahead_);
      for (int64_t at = 0; at < args_.q.width * size_of(args_.key_dtype()); at += kCacheLine)
        __builtin_prefetch(row + at, 0, 2);
    }
  }

  /// For four runs. A key's dot products become a line, with a query in each lane.
  void multiply_keys(const Group& group, int first_run) {
    const Run* runs = runs_ + first_run;
    fence();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t at = 0; at < args_.q.width; at += kStep) {
      _tile_loadd(6, group.queries + at / 2, sizeof(Words));
      _tile_loadd(4, runs[0].first + 2 * at, runs[0].pitch);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(5, runs[1].first + 2 * at, runs[1].pitch);
      _tile_dpbf16ps(1, 5, 6);
      _tile_loadd(7, runs[2].first + 2 * at, runs[2].pitch);
      _tile_dpbf16ps(2, 7, 6);
      _tile_loadd(4, runs[3].first + 2 * at, runs[3].pitch);
      _tile_dpbf16ps(3, 4, 6);
      prefetch_keys(2);
    }
    _tile_stored(0, scores_[first_run], sizeof(Floats));
    _tile_stored(1, scores_[first_run + 1], sizeof(Floats));
    _tile_stored(2, scores_[first_run + 2], sizeof(Floats));
    _tile_stored(3, scores_[first_run + 3], sizeof(Floats));
    fence();
  }

  /// Makes the A operands of PV, and rescales the earlier accumulators.
  void to_probabilities(Group& group, int first, int runs) {
    const Floats none = Simd::splat(no_score());
    const float scale = args_.score_scale();
    Floats largest = group.largest;
    for (int key = 0; key < runs * kSide; ++key) {
      Floats& score = scores_[key / kSide][key % kSide];
      score = group.ends > first + key ? score * scale : none;
      largest = largest < score ? score : largest;
    }
    const Floats base = largest == none ? Floats{} : largest;
    const Floats factors = exp2<Simd>(group.largest - base);
    for (int lane = 0; lane < kSide; ++lane) {
      if (largest[lane] == group.largest[lane]) continue;
      for (int i = 0; i < args_.out.width / kSide; ++i) group.sums[i][lane] *= factors[lane];
    }
    Floats totals{};
    for (int run = 0; run < runs; ++run) {
      const uint8_t* rows[kSide];
      for (int key = 0; key < kSide; ++key) {
        totals += scores_[run][key] = exp2<Simd>(scores_[run][key] - base);
        rows[key] = reinterpret_cast<const uint8_t*>(&scores_[run][key]);
      }
      for (int lane = 0; lane < kSide; lane += 4) {
        const auto lines = Simd::transpose(rows, int64_t{4} * lane);
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Words rounded = (lines[i] + 0x8000U) >> 16;  // A NaN may be lost here, but stays in the total.
          probabilities_[run][0][lane + i] = rounded;
          probabilities_[run][1][lane + i] = rounded << 16;
        }
      }
      prefetch_keys(2);
    }
    group.totals = Simd::fma(group.totals, factors, totals);
    group.largest = largest;
  }

  void add_values(Group& group, int runs) {
    fence();
    for (int64_t at = 0; at < args_.out.width; at += 2 * kStep) {
      Floats(*sums)[kSide] = group.sums + at / kSide;
      _tile_loadd(0, sums[0], sizeof(Floats));
      _tile_loadd(1, sums[1], sizeof(Floats));
      _tile_loadd(2, sums[2], sizeof(Floats));
      _tile_loadd(3, sums[3], sizeof(Floats));
      for (int run = 0; run < runs; ++run) {
        _tile_loadd(4, probabilities_[run][0], sizeof(Words));
        _tile_loadd(6, runs_[run].first + 2 * at, runs_[run].pitch);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(5, probabilities_[run][1], sizeof(Words));
        _tile_dpbf16ps(1, 5, 6);
        _tile_loadd(7, runs_[run].first + 2 * (at + kStep), runs_[run].pitch);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
        prefetch_keys(1);
      }
      _tile_stored(0, sums[0], sizeof(Floats));
      _tile_stored(1, sums[1], sizeof(Floats));
      _tile_stored(2, sums[2], sizeof(Floats));
      _tile_stored(3, sums[3], sizeof(Floats));
    }
    fence();
  }

  Group groups_[kMaxGroups];
  Floats scores_[kRuns][kSide];
  Words probabilities_[kRuns][2][kSide];
  alignas(kCacheLine) BFloat16 gathered_[kRuns][kSide][kMaxWidth];
  Run runs_[kRuns];
  const MlaDecodeArgs& args_;
  const QueryBlock& block_;
  int ahead_ = 0;
  int ahead_end_ = 0;
};

}  // namespace ferrule::cpu
