// MoE routing (top-k, with or without groups of experts), and the weighted sum of the experts' results.
#pragma once

#include "backends/simt/norm/teams.h"
#include "backends/simt/primitives/packs.h"
#include "kernel/sigmoid.h"

namespace ferrule::simt {

template <class Simt>
FERRULE_INLINE float sigmoid_of(const Simt& simt, float logit) {
  return 1 / (1 + simt.exp2(logit * kMinusLog2E));
}

/// A work-group (block) for each token.
template <class Simt>
struct ExpertScores {
  static constexpr int kMaxThreads = ExpertScoresArgs::kMaxGroups;
  static constexpr bool kDependentLaunch = true;
  ExpertScoresArgs args;

  static void run(const ExpertScoresArgs& args, const Queue& queue) {
    Simt::launch(queue, {args.out.count, kMaxThreads, 4 * args.groups}, ExpertScores{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    auto* scores = args.out.row<float>(simt.group());
    auto* ranks = reinterpret_cast<uint32_t*>(simt.local());
    simt.await_earlier_kernels();
    for (int i = simt.thread(); i < args.out.width; i += kMaxThreads) {
      const float logit = load_float(args.logits.row(simt.group()), args.logits.dtype, i);
      scores[i] = args.bias.exists() ? sigmoid_of(simt, logit) + load_float(args.bias.data, args.bias.dtype, i) : logit;
    }
    simt.barrier();
    if (simt.thread() < args.groups) ranks[simt.thread()] = args.group_rank(scores, simt.thread());
    simt.barrier();
    if (simt.thread() < args.groups) args.drop_unless_best(scores, ranks, simt.thread());
  }
};

/// A sub-group (warp) goes through a token's experts from the best down, and finds each from the one before.
template <class Simt>
struct RankedExperts {
  static constexpr int kHeld = 8;  // The ranks that a lane keeps in registers. It reads any others in each round.

  uint32_t held[kHeld];
  uint32_t rank = UINT32_MAX;
  int expert = -1;

  FERRULE_INLINE RankedExperts(const Simt& simt, const TopExpertsArgs& args, int64_t token) {
    const auto last = static_cast<int>(args.logits.width) - 1;
    on_float_type(args.ranked.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      FERRULE_UNROLL
      for (int i = 0; i < kHeld; ++i)
        held[i] = bit_cast<uint32_t>(to_float(args.ranked.row<T>(token)[min_of(i * Simt::kLanes + simt.lane(), last)]));
    });
    FERRULE_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = i * Simt::kLanes + simt.lane() <= last ? rank_of(bit_cast<float>(held[i])) : 0;
  }

  FERRULE_INLINE void advance(const Simt& simt, const TopExpertsArgs& args, int64_t token) {
    uint32_t best = 0;
    uint32_t best_expert = 0;
    const auto consider = [&](int other, uint32_t other_rank) FERRULE_INLINE_LAMBDA {
      const bool wins = other_rank > best && other_rank <= rank - (other > expert ? 0 : 1);
      best = wins ? other_rank : best;
      best_expert = wins ? other : best_expert;
    };
    FERRULE_UNROLL
    for (int i = 0; i < kHeld; ++i) consider(i * Simt::kLanes + simt.lane(), held[i]);
    FERRULE_NO_UNROLL
    for (int other = kHeld * Simt::kLanes + simt.lane(); other < args.logits.width; other += Simt::kLanes)
      consider(other, rank_of(load_float(args.ranked.row(token), args.ranked.dtype, other)));
    rank = simt.max_over_lanes(best);
    expert = static_cast<int>(~simt.max_over_lanes(best == rank ? ~best_expert : 0));
  }
};

/// A sub-group for each token.
template <class Simt>
struct TopExperts {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  TopExpertsArgs args;

  static void run(const TopExpertsArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.logits.count * Simt::kLanes), TopExperts{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t token = min_of(global_thread(simt) / Simt::kLanes, args.logits.count - 1);
    simt.await_earlier_kernels();
    route(simt, args, token, token == global_thread(simt) / Simt::kLanes);
  }

  static FERRULE_INLINE void route(const Simt& simt, const TopExpertsArgs& args, int64_t token, bool writes) {
    const auto experts = static_cast<int>(args.logits.width);
    const auto chosen = static_cast<int>(args.ids.width);
    const uint8_t* logits = args.logits.row(token);
    const auto logit = [&](int64_t expert)
                           FERRULE_INLINE_LAMBDA { return load_float(logits, args.logits.dtype, expert); };
    RankedExperts<Simt> ranked(simt, args, token);
    float largest = 0;
    const auto power = [&](int64_t expert) FERRULE_INLINE_LAMBDA {
      return args.sigmoid ? sigmoid_of(simt, logit(expert)) : simt.exp2((logit(expert) - largest) * kLog2E);
    };
    FERRULE_NO_UNROLL
    for (int place = 0; place < chosen; ++place) {
      ranked.advance(simt, args, token);
      if (place == 0) largest = logit(ranked.expert);
      if (writes && place % Simt::kLanes == simt.lane()) args.set_id(token, place, ranked.expert);
    }
    // A lane reads back only the ids that it wrote.
    float total = 0;
    for (int i = simt.lane(); writes && i < (args.normalize ? chosen : experts); i += Simt::kLanes)
      total += power(args.normalize ? args.id(token, i) : i);
    total = sum_over_lanes(simt, total);
    if (args.sigmoid) total = args.normalize ? total + kLeastScoreSum : 1;
    for (int place = simt.lane(); writes && place < chosen; place += Simt::kLanes)
      store_float(args.weights.row(token), args.weights.dtype, place,
                  power(args.id(token, place)) / total * args.scale);
  }
};

/// `T` is as in packs.h.
template <class Simt, class T>
struct Combine {
  static constexpr int kAtOnce = std::is_void_v<T> ? 1 : 4;  // The experts whose loads are in flight together.
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  CombineArgs args;

  static void run(const CombineArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.out.count, args.out.width, kPack), Combine{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, args.out.width);
    simt.await_earlier_kernels();
    if (run.row >= args.out.count) return;
    Pack sums{};
    const int64_t chosen = args.weights.width;
    FERRULE_NO_UNROLL
    for (int64_t first = 0; first < chosen; first += kAtOnce) {
      Pack results[kAtOnce];
      float weights[kAtOnce];
      FERRULE_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const uint8_t* row = args.results.row(run.row * chosen + min_of(first + k, chosen - 1));
        results[k] = load_pack<T>(simt, row, args.out.dtype, run.first, run.count);
      }
      on_float_type(args.weights.dtype, [&]<class W>(W) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int k = 0; k < kAtOnce; ++k)
          weights[k] = to_float(args.weights.row<W>(run.row)[min_of(first + k, chosen - 1)]);
      });
      FERRULE_UNROLL
      for (int i = 0; i < kAtOnce * kPack; ++i) {
        float& sum = sums[i % kPack];
        sum = first + i / kPack < chosen ? simt.fma(results[i / kPack][i % kPack], weights[i / kPack], sum) : sum;
      }
    }
    store_pack<T>(simt, args.out.row(run.row), args.out.dtype, run.first, sums, run.count);
  }
};

}  // namespace ferrule::simt
