// MoE routing (top-k, with or without groups of experts), and the weighted sum of the experts' results.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/powers.h"

namespace ferrule::cpu {

/// The expert that ranks next after `previous`, or the first if that is negative.
template <class Simd, class T>
FERRULE_INLINE int32_t next_expert(const T* logits, int32_t experts, int32_t previous) {
  using Words = typename Simd::Words;
  using Ints = typename Simd::Ints;
  const uint32_t bound = previous < 0 ? UINT32_MAX : rank_of(to_float(logits[previous]));
  Words best{};
  Ints places{};
  for_each_vector<Simd>(0, experts, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
    const auto values = load_some<Simd>(logits + i, lanes);
    const Words size = bit_cast<Words>(values) & 0x7fffffffU;
    const Words ranks = size > 0x7f800000U ? ~Words{} : (values < 0 ? 0x80000000U - size : 0x80000000U + size);
    const Ints ids = Simd::lane_numbers() + static_cast<int32_t>(i);
    const Ints wins = (ids < experts) & (ranks > best) & ((ranks < bound) | ((ranks == bound) & (ids > previous)));
    best = wins ? ranks : best;
    places = wins ? ids : places;
  });
  const uint32_t top = Simd::reduce(best, [](Words a, Words b) FERRULE_INLINE_LAMBDA { return a < b ? b : a; });
  return Simd::reduce(best == top ? places : Ints{} + INT32_MAX,
                      [](Ints a, Ints b) FERRULE_INLINE_LAMBDA { return a < b ? a : b; });
}

template <class Simd, class T>
void top_experts(const TopExpertsArgs& args, const Queue& queue) {
  const auto experts = static_cast<int32_t>(args.logits.width);
  parallel_for(queue, args.logits.count, 8 * args.ids.width * experts, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const T* logits = args.logits.row<T>(token);
      for (int32_t place = 0, expert = -1; place < args.ids.width; ++place) {
        expert = args.ranked.dtype == args.logits.dtype
                     ? next_expert<Simd>(args.ranked.row<T>(token), experts, expert)
                     : next_expert<Simd>(args.ranked.row<float>(token), experts, expert);
        args.set_id(token, place, expert);
      }
      const float largest = to_float(logits[args.id(token, 0)]);
      const auto power = [&](int64_t place) {
        const float logit = to_float(logits[args.id(token, place)]);
        return args.sigmoid ? sigmoid<Simd>(Simd::splat(logit))[0] : exp2<Simd>((logit - largest) * kLog2E);
      };
      float total = args.sigmoid ? kLeastScoreSum : 0;
      if (args.normalize) {
        for (int64_t place = 0; place < args.ids.width; ++place) total += power(place);
      } else if (args.sigmoid) {
        total = 1;
      } else {
        typename Simd::Floats totals{};
        for_each_vector<Simd>(0, experts, [&](int64_t i, int32_t lanes) FERRULE_INLINE_LAMBDA {
          const auto powers = exp2<Simd>((load_some<Simd>(logits + i, lanes) - largest) * kLog2E);
          totals += Simd::lane_numbers() < lanes ? powers : typename Simd::Floats{};
        });
        total = Simd::sum(totals);
      }
      for (int64_t place = 0; place < args.ids.width; ++place)
        store_float(args.weights.row(token), args.weights.dtype, place, power(place) / total * args.scale);
    }
  });
}

template <class Simd, class T>
void expert_scores(const ExpertScoresArgs& args, const Queue& queue) {
  parallel_for(queue, args.out.count, 64 * args.out.width, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      auto* scores = args.out.row<float>(token);
      convert<Simd>(scores, args.logits.row<T>(token), args.out.width);
      if (args.bias.exists()) {
        on_float_type(args.bias.dtype, [&]<class Bias>(Bias) {
          for_each_vector<Simd>(0, args.out.width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
            store_some<Simd>(
                scores + i, lanes,
                sigmoid<Simd>(load_some<Simd>(scores + i, lanes)) + load_some<Simd>(args.bias.row<Bias>(0) + i, lanes));
          });
        });
      }
      uint32_t ranks[ExpertScoresArgs::kMaxGroups];
      for (int group = 0; group < args.groups; ++group) ranks[group] = args.group_rank(scores, group);
      for (int group = 0; group < args.groups; ++group) args.drop_unless_best(scores, ranks, group);
    }
  });
}

template <class Simd, class T>
void combine(const CombineArgs& args, const Queue& queue) {
  constexpr int64_t kChunk = 1024;
  const int64_t chosen = args.weights.width;
  parallel_for(queue, args.out.count, chosen * args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t first = 0; first < args.out.width; first += kChunk) {
        const int64_t count = min_of(kChunk, args.out.width - first);
        float sums[kChunk] = {};
        for (int64_t place = 0; place < chosen; ++place) {
          const auto weight = Simd::splat(load_float(args.weights.row(token), args.weights.dtype, place));
          const T* results = args.results.row<T>(token * chosen + place) + first;
          for_each_vector<Simd>(0, count, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
            Simd::store(sums + i, Simd::fma(load_some<Simd>(results + i, lanes), weight, Simd::load(sums + i)));
          });
        }
        convert<Simd>(args.out.row<T>(token) + first, sums, count);
      }
    }
  });
}

}  // namespace ferrule::cpu
