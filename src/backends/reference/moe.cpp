#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "backends/reference/kernels.h"

namespace ferrule::reference {

void run(const TopExpertsArgs& args, const Queue& /*queue*/) {
  for (int64_t token = 0; token < args.logits.count; ++token) {
    const auto logit = [&](int32_t expert) { return element(args.logits, token, expert); };
    std::vector<int32_t> experts(args.logits.width);
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::stable_sort(experts, std::greater{}, [&](int32_t expert) {
      return rank_of(static_cast<float>(element(args.ranked, token, expert)));
    });
    if (args.normalize) experts.resize(args.ids.width);
    const auto power = [&](int32_t expert) {
      return args.sigmoid ? 1 / (1 + std::exp(-logit(expert))) : std::exp(logit(expert) - logit(experts[0]));
    };
    double total = args.sigmoid ? kLeastScoreSum : 0;
    for (const int32_t expert : experts) total += power(expert);
    for (int64_t place = 0; place < args.ids.width; ++place) {
      args.set_id(token, place, experts[place]);
      set_element(args.weights, token, place,
                  power(experts[place]) / (args.sigmoid && !args.normalize ? 1 : total) * args.scale);
    }
  }
}

void run(const ExpertScoresArgs& args, const Queue& /*queue*/) {
  for (int64_t token = 0; token < args.out.count; ++token) {
    for (int64_t i = 0; i < args.out.width; ++i) {
      const double logit = element(args.logits, token, i);
      set_element(args.out, token, i,
                  args.bias.exists() ? 1 / (1 + std::exp(-logit)) + element(args.bias, 0, i) : logit);
    }
    std::vector<uint32_t> ranks(args.groups);
    for (int group = 0; group < args.groups; ++group) ranks[group] = args.group_rank(args.out.row<float>(token), group);
    for (int group = 0; group < args.groups; ++group)
      args.drop_unless_best(args.out.row<float>(token), ranks.data(), group);
  }
}

void run(const CombineArgs& args, const Queue& /*queue*/) {
  const int64_t chosen = args.weights.width;
  for (int64_t token = 0; token < args.out.count; ++token) {
    for (int64_t i = 0; i < args.out.width; ++i) {
      double sum = 0;
      for (int64_t place = 0; place < chosen; ++place)
        sum += element(args.weights, token, place) * element(args.results, token * chosen + place, i);
      set_element(args.out, token, i, sum);
    }
  }
}

}  // namespace ferrule::reference
