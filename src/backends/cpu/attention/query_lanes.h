// Flash attention with a query in each SIMD lane, in tiles of 48 keys. QK^T and PV both broadcast the cache through
// float_microkernel.h, so the online softmax crosses no lanes.
#pragma once

#include "backends/cpu/attention/softmax.h"
#include "backends/cpu/gemm/float_microkernel.h"

namespace ferrule::cpu {

/// Keys or values as floats.
struct FloatTile {
  const float* first;
  int64_t pitch;
};

template <class Simd, int kQueries = FloatPanel<Simd>::kWidth>
class QueryLanes {
 public:
  using Panel = FloatPanel<Simd, kQueries>;
  using Line = typename Panel::Line;
  using Floats = typename Simd::Floats;
  static constexpr int kWidth = Panel::kWidth;
  static constexpr int kTileKeys = 48;
  using Mask = std::conditional_t<(kWidth > 32), uint64_t, uint32_t>;  // A bit for each lane.
  static constexpr Mask kAllLanes = ~Mask{0};

  static int64_t lines_for(int64_t key_width, int64_t value_width) { return round_up(key_width, 4) + value_width; }

  /// `load(lane, floats)` gives a query. `buffer` has room for kWidth of them, each rounded up to 4 floats.
  template <class Load>
  void start(Line* lines, int64_t key_width, int64_t value_width, int lanes, float* buffer, const Load& load) {
    const int64_t pitch = round_up(key_width, 4);
    queries_ = lines;
    sums_ = lines + pitch;
    key_width_ = key_width;
    value_width_ = value_width;
    const uint8_t* rows[kWidth];
    memset(buffer, 0, kWidth * pitch * sizeof(float));
    for (int lane = 0; lane < kWidth; ++lane) {
      rows[lane] = reinterpret_cast<const uint8_t*>(buffer + lane * pitch);
      if (lane < lanes) load(lane, buffer + lane * pitch);
    }
    Panel::transpose(queries_, rows, key_width);
    memset(static_cast<void*>(sums_), 0, value_width * sizeof(Line));
    for (Floats& largest : largest_.vectors) largest = Simd::splat(no_score());
    totals_ = {};
  }

  /// `seers` has the lanes that see each key, and `score` takes dot products to exponents of 2.
  template <class Score>
  void weigh_keys(Line* probabilities, FloatTile keys, int count, const Mask* seers, const Score& score) {
    memset(static_cast<void*>(probabilities), 0, count * sizeof(Line));
    Panel::multiply(
        probabilities, queries_, key_width_, [&](int64_t key) { return keys.first + key * keys.pitch; }, 1, 0, count);
    for (int vector = 0; vector < Panel::kVectors; ++vector)
      to_probabilities(probabilities, count, vector, seers, score);
  }

  void add_values(const Line* probabilities, FloatTile values, int count) {
    Panel::multiply(
        sums_, probabilities, count, [&](int64_t channel) { return values.first + channel; }, values.pitch, 0,
        value_width_);
  }

  float largest(int lane) { return largest_.lanes()[lane]; }
  float total(int lane) { return totals_.lanes()[lane]; }

  void read_sums(float* to, int lane, float factor) const {
    for (int64_t i = 0; i < value_width_; ++i) to[i] = sums_[i].lanes()[lane] * factor;
  }

 private:
  /// Replaces dot products by probabilities, and rescales the earlier accumulators.
  template <class Score>
  FERRULE_INLINE void to_probabilities(Line* probabilities, int count, int vector, const Mask* seers,
                                       const Score& score_of) {
    const auto lane_bits = Simd::splat(1U) << bit_cast<typename Simd::Words>(Simd::lane_numbers());
    const Floats none = Simd::splat(no_score());
    const Floats before = largest_.vectors[vector];
    Floats largest = before;
    for (int key = 0; key < count; ++key) {
      Floats score = score_of(probabilities[key].vectors[vector]);
      if (seers[key] != kAllLanes)
        score = (lane_bits & static_cast<uint32_t>(seers[key] >> vector * Simd::kLanes)) != 0 ? score : none;
      probabilities[key].vectors[vector] = score;
      largest = largest < score ? score : largest;
    }
    const Floats base = largest == none ? Floats{} : largest;
    const Floats factor = exp2<Simd>(before - base);
    Floats total{};
    for (int key = 0; key < count; ++key) {
      probabilities[key].vectors[vector] = exp2<Simd>(probabilities[key].vectors[vector] - base);
      total += probabilities[key].vectors[vector];
    }
    if (Simd::sum(largest != before) != 0) {
      for (int64_t i = 0; i < value_width_; ++i) sums_[i].vectors[vector] *= factor;
    }
    totals_.vectors[vector] = Simd::fma(totals_.vectors[vector], factor, total);
    largest_.vectors[vector] = largest;
  }

  Line largest_;
  Line totals_;
  Line* queries_;
  Line* sums_;
  int64_t key_width_;
  int64_t value_width_;
};

}  // namespace ferrule::cpu
