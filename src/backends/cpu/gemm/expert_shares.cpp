#include "backends/cpu/gemm/expert_shares.h"

#include <algorithm>
#include <utility>

namespace ferrule::cpu {

size_t ExpertShares::bytes(const MatmulArgs& args, int64_t tokens) {
  const int64_t count = tokens * args.pairs_per_token;
  return count * sizeof(Pairing) + args.experts * sizeof(int64_t) +
         (min_of(args.experts, count) + count / kMaxBatch) * sizeof(Share);
}

ExpertShares::ExpertShares(const MatmulArgs& args, int64_t first_token, int64_t tokens, uint8_t* scratch,
                           int64_t batch_tokens)
    : pairs(reinterpret_cast<Pairing*>(scratch)), pair_count(tokens * args.pairs_per_token) {
  auto* ends = reinterpret_cast<int64_t*>(pairs + pair_count);
  auto* first_share = reinterpret_cast<Share*>(ends + args.experts);
  const int64_t first_pair = first_token * args.pairs_per_token;
  const auto expert_of = [&](int64_t pair) { return args.has_experts ? args.expert_ids[pair] : 0; };
  std::fill_n(ends, args.experts, 0);
  for (int64_t pair = first_pair; pair < first_pair + pair_count; ++pair) {
    if (expert_of(pair) >= 0) ++ends[expert_of(pair)];
  }
  Share* share = first_share;
  for (int64_t expert = 0, first = 0; expert < args.experts; ++expert) {
    int64_t left = std::exchange(ends[expert], first);
    for (int64_t parts = ceil_div(left, batch_tokens); parts > 0; --parts, ++share) {
      *share = {expert, first, ceil_div(left, parts)};
      first += share->count;
      left -= share->count;
    }
  }
  for (int64_t pair = first_pair; pair < first_pair + pair_count; ++pair) {
    if (expert_of(pair) >= 0) pairs[ends[expert_of(pair)]++] = {pair / args.pairs_per_token - first_token, pair};
  }
  shares = {first_share, share};
}

}  // namespace ferrule::cpu
