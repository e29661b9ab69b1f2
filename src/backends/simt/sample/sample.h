// Chooses a token as kernel/sampling.h describes, with a work-group (block) for each row.
//
// Every pass reads the logits again, from the L2 cache. A thread remembers the best of its own scores, and skips a pass
// whose pivot is above that, as most do after the first few.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "kernel/sampling.h"

namespace ferrule::simt {

template <class Simt, class T>
class SampledRow {
 public:
  static constexpr int kMaxThreads = 1024;
  static constexpr int kLocalBytes = kMaxThreads / Simt::kLanes * sizeof(Tally);

  FERRULE_INLINE SampledRow(const Simt& simt, const SampleArgs& args) : simt_(simt), args_(args) {}

  FERRULE_INLINE Best find_best() {
    Best own{minus_infinity(), 0};
    for_each_score([&](int token, float score) FERRULE_INLINE_LAMBDA {
      // A NaN counts as +inf, which is refused too.
      if (!(score <= own.score)) own = {score > own.score ? score : -minus_infinity(), token};
    });
    own_best_ = own.score;
    best_ = best_in_group(own);
    return best_;
  }

  FERRULE_INLINE Tally tally(float pivot, bool by_probability) const {
    Tally own{0, -minus_infinity(), own_best_ < pivot ? own_best_ : minus_infinity()};
    if (own_best_ >= pivot) {
      for_each_score([&](int /*token*/, float score) FERRULE_INLINE_LAMBDA {
        own = merged(own, score >= pivot ? Tally{by_probability ? probability(score) : 1, score, minus_infinity()}
                                         : Tally{0, -minus_infinity(), score});
      });
    }
    return over_group(own);
  }

  FERRULE_INLINE int32_t race(float floor, const Noise& noise) const {
    Best leader{0, best_.token};
    if (own_best_ >= floor) {
      for_each_score([&](int token, float score) FERRULE_INLINE_LAMBDA {
        if (score < floor) return;
        const float uniform = static_cast<float>(noise.bits(static_cast<uint32_t>(token))) * Noise::kUnit;
        if (probability(score) <= uniform * leader.score) return;
        const float result = probability(score) / Noise::waiting_time(simt_, uniform);
        if (result > leader.score) leader = {result, token};
      });
    }
    return best_in_group(leader).token;
  }

 private:
  FERRULE_INLINE float probability(float score) const { return simt_.exp2((score - best_.score) * args_.scale); }

  /// The thread's tokens, in rising order. Its loads of `kLoads` packs are in flight together.
  template <class Visit>
  FERRULE_INLINE void for_each_score(const Visit& visit) const {
    constexpr int kLoads = 4;
    const T* logits = args_.logits.row<T>(simt_.group());
    const uint8_t* seen = args_.seen.exists() ? args_.seen.row(simt_.group()) : nullptr;
    const auto width = static_cast<int>(args_.logits.width);
    const int step = simt_.threads() * kPack;
    int first = simt_.thread() * kPack;
    FERRULE_NO_UNROLL
    for (; is_aligned(logits) && reinterpret_cast<uintptr_t>(seen) % kPack == 0 && first + kPack <= width;) {
      const int loads = min_of((width - kPack - first) / step + 1, int{kLoads});
      Stored<T, kPack> packs[kLoads] = {};
      uint64_t flags[kLoads] = {};
      FERRULE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (i < loads) packs[i] = Stored<T, kPack>::load(simt_, logits + first + i * step);
        if (i < loads && seen != nullptr) flags[i] = *reinterpret_cast<const uint64_t*>(seen + first + i * step);
      }
      FERRULE_UNROLL
      for (int i = 0; i < kLoads * kPack; ++i) {
        const float logit = packs[i / kPack][i % kPack];
        const bool is_seen = (flags[i / kPack] >> (8 * (i % kPack)) & 0xff) != 0;
        if (i / kPack < loads) visit(first + i / kPack * step + i % kPack, is_seen ? args_.penalized(logit) : logit);
      }
      first += loads * step;
    }
    FERRULE_NO_UNROLL
    for (; first < width; first += step) {
      FERRULE_NO_UNROLL
      for (int token = first; token < min_of(first + kPack, width); ++token) {
        const float logit = to_float(logits[token]);
        visit(token, seen != nullptr && seen[token] != 0 ? args_.penalized(logit) : logit);
      }
    }
  }

  static FERRULE_INLINE Tally merged(const Tally& a, const Tally& b) {
    return {a.weight + b.weight, min_of(a.least, b.least), max_of(a.greatest_below, b.greatest_below)};
  }

  /// Every thread gets the same bits, so all take the same branches.
  FERRULE_INLINE Tally over_group(Tally tally) const {
    FERRULE_UNROLL
    for (int distance = Simt::kLanes / 2; distance > 0; distance /= 2) {
      tally = merged(tally, {simt_.shuffle_xor(tally.weight, distance), simt_.shuffle_xor(tally.least, distance),
                             simt_.shuffle_xor(tally.greatest_below, distance)});
    }
    auto* parts = reinterpret_cast<Tally*>(simt_.local());
    simt_.barrier();
    if (simt_.lane() == 0) parts[simt_.sub_group()] = tally;
    simt_.barrier();
    tally = parts[0];
    for (int part = 1; part < simt_.threads() / Simt::kLanes; ++part) tally = merged(tally, parts[part]);
    return tally;
  }

  /// Of a tie, the lower token.
  FERRULE_INLINE Best best_in_group(const Best& own) const {
    const float score = over_group({0, 0, own.score}).greatest_below;
    const float token = own.score == score ? static_cast<float>(own.token) : -minus_infinity();
    return {score, static_cast<int32_t>(over_group({0, token, 0}).least)};
  }

  const Simt& simt_;
  const SampleArgs& args_;
  float own_best_ = 0;
  Best best_{};
};

template <class Simt, class T>
struct Sample {
  static constexpr int kMaxThreads = SampledRow<Simt, T>::kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  SampleArgs args;

  static void run(const SampleArgs& args, const Queue& queue) {
    const auto useful = static_cast<int>(round_up(ceil_div(args.logits.width, kPack), Simt::kLanes));
    const int threads = min_of(useful, min_of(kMaxThreads, Simt::limits(queue).max_threads));
    Simt::launch(queue, {args.logits.count, threads, SampledRow<Simt, T>::kLocalBytes}, Sample{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    simt.await_earlier_kernels();
    SampledRow<Simt, T> row(simt, args);
    const int32_t token = choose_token(args, row, simt.group());
    if (simt.thread() == 0) *args.tokens.row<int64_t>(simt.group()) = token;
  }
};

/// One sub-group (warp).
template <class Simt>
struct AppendTokens {
  static constexpr int kMaxThreads = Simt::kLanes;
  static constexpr bool kDependentLaunch = true;
  AppendTokensArgs args;

  static void run(const AppendTokensArgs& args, const Queue& queue) {
    Simt::launch(queue, {1, kMaxThreads}, AppendTokens{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    simt.await_earlier_kernels();
    const int64_t step = *args.step;
    uint32_t goes_on = 0;
    for (int64_t i = simt.lane(); i < args.sequences; i += Simt::kLanes) goes_on |= args.append(i, step) ? 1 : 0;
    for (int64_t i = simt.lane(); i < args.counter_count; i += Simt::kLanes) ++args.counters[i];
    goes_on = simt.max_over_lanes(goes_on);
    simt.barrier();
    if (simt.lane() != 0) return;
    *args.step = step + 1;
    *args.goes_on = static_cast<uint8_t>(goes_on);
  }
};

}  // namespace ferrule::simt
