// Chooses a token as kernel/sampling.h describes. A thread takes a row, and keeps its scores in fp32 for later passes.
#pragma once

#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/powers.h"
#include "kernel/sampling.h"

namespace ferrule::cpu {

template <class Simd, class T>
class SampledRow {
 public:
  static size_t scratch_bytes(const SampleArgs& args) {
    return args.is_random ? args.logits.count * pitch_of(args) * sizeof(float) : 0;
  }

  static void run(const SampleArgs& args, const Queue& queue) {
    parallel_for(queue, args.logits.count, 4 * args.logits.width, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        SampledRow row(args, index, reinterpret_cast<float*>(queue.scratch));
        *args.tokens.row<int64_t>(index) = choose_token(args, row, index);
      }
    });
  }

  Best find_best() {
    const SampleArgs args = args_;  // The compiler knows that no store changes a copy.
    const T* logits = args.logits.row<T>(index_);
    const uint8_t* seen = args.seen.exists() ? args.seen.row(index_) : nullptr;
    float* kept = scores_;
    Floats best = Simd::splat(minus_infinity());
    Ints tokens{};
    Ints has_nan{};
    for_each_vector<Simd>(0, args.logits.width, [&](int64_t i, int32_t lanes) FERRULE_INLINE_LAMBDA {
      Floats scores = load_some<Simd>(logits + i, lanes);
      if (seen != nullptr) {
        uint8_t flags[Simd::kLanes] = {};
        memcpy(flags, seen + i, lanes);
        scores = Simd::load_bytes(flags) != 0 ? args.penalized(scores) : scores;
      }
      scores = Simd::lane_numbers() < lanes ? scores : Simd::splat(minus_infinity());
      if (kept != nullptr) Simd::store(kept + i, scores);
      has_nan |= (bit_cast<Ints>(scores) & 0x7fffffff) > 0x7f800000;
      tokens = scores > best ? Simd::lane_numbers() + static_cast<int32_t>(i) : tokens;
      best = scores > best ? scores : best;
    });
    best_ = {largest(best), 0};
    best_.token = -largest(best == best_.score ? -tokens : Ints{} - INT32_MAX);
    return Simd::sum(has_nan) != 0 ? Best{quiet_nan(), 0} : best_;
  }

  Tally tally(float pivot, bool by_probability) const {
    const Floats none = Simd::splat(minus_infinity());
    Floats weights{};
    Floats negated_least = none;
    Floats below = none;
    for (int64_t i = 0; i < args_.logits.width; i += Simd::kLanes) {
      const Floats scores = Simd::load(scores_ + i);
      const auto counts = scores >= pivot;
      weights += counts ? (by_probability ? probabilities(scores) : Simd::splat(1.0F)) : Floats{};
      negated_least = larger(negated_least, counts ? -scores : none);
      below = larger(below, counts ? none : scores);
    }
    return {Simd::sum(weights), -largest(negated_least), largest(below)};
  }

  int32_t race(float floor, const Noise& noise) const {
    Best leader{0, best_.token};
    for (int32_t i = 0; i < args_.logits.width; i += Simd::kLanes) {
      const Floats scores = Simd::load(scores_ + i);
      const Floats chances = scores >= floor ? probabilities(scores) : Floats{};
      const auto bits = noise.bits(bit_cast<typename Simd::Words>(Simd::lane_numbers() + i));
      const Floats uniform = Simd::to_floats(bit_cast<Ints>(bits)) * Noise::kUnit;
      // Few tokens can take the lead, and only those need a logarithm.
      if (Simd::sum(chances > uniform * leader.score) == 0) continue;
      for (int lane = 0; lane < Simd::kLanes; ++lane) {
        const float score = chances[lane] / Noise::waiting_time(*this, uniform[lane]);
        if (score > leader.score) leader = {score, i + lane};
      }
    }
    return leader.token;
  }

  static float log2(float value) { return std::log2(value); }

 private:
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;

  SampledRow(const SampleArgs& args, int64_t index, float* scratch)
      : args_(args), index_(index), scores_(args.is_random ? scratch + index * pitch_of(args) : nullptr) {}

  static int64_t pitch_of(const SampleArgs& args) { return round_up(args.logits.width, Simd::kLanes); }

  template <class Vector>
  static FERRULE_INLINE Vector larger(Vector a, Vector b) {
    return a < b ? b : a;
  }
  template <class Vector>
  static FERRULE_INLINE auto largest(Vector values) {
    return Simd::reduce(values, [](Vector a, Vector b) FERRULE_INLINE_LAMBDA { return larger(a, b); });
  }

  FERRULE_INLINE Floats probabilities(Floats scores) const { return exp2<Simd>((scores - best_.score) * args_.scale); }

  const SampleArgs& args_;
  int64_t index_;
  float* scores_;
  Best best_{};
};

}  // namespace ferrule::cpu
