#include "backends/cpu/gemm/driver.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernel/host.h"

namespace ferrule::cpu {
namespace {

/// Adjacent pairs of one expert.
struct Share {
  int64_t expert;
  int64_t first;
  int64_t count;
};

/// The tokens in a pass, and the parts of its scratch.
struct Pass {
  int64_t tokens;
  size_t pairs_at;
  size_t shares_at;
  size_t ends_at;
  size_t bytes;

  Pass(const GemmSteps& gemm, const MatmulArgs& args) {
    // Experts get few tokens each, so a pass takes as many as the workspace allows.
    constexpr size_t kPassBytes = 128 << 20;
    const size_t token_bytes = gemm.prepared_bytes(2, args.x.width) - gemm.prepared_bytes(1, args.x.width) +
                               args.pairs_per_token * (sizeof(Pairing) + sizeof(Share));
    const auto fitting = static_cast<int64_t>(max_of<size_t>(kPassBytes / token_bytes, 1));
    const int64_t most = args.has_experts ? fitting : min_of(fitting, kMaxBatch);
    tokens = ceil_div(args.x.count, ceil_div(args.x.count, most));
    const int64_t pairs = tokens * args.pairs_per_token;
    pairs_at = round_up(gemm.prepared_bytes(tokens, args.x.width), kCacheLine);
    shares_at = pairs_at + pairs * sizeof(Pairing);
    ends_at = shares_at + (min_of(args.experts, pairs) + pairs / kMaxBatch) * sizeof(Share);
    bytes = ends_at + args.experts * sizeof(int64_t);
  }
};

/// Sorts the pass's pairs by expert, into shares of at most a batch. Writes zeros for the pairs that have no expert.
std::span<const Share> route(const MatmulArgs& args, int64_t first_token, int64_t tokens, Pairing* pairs, Share* shares,
                             int64_t* ends) {
  const int64_t first_pair = first_token * args.pairs_per_token;
  const int64_t end_pair = first_pair + tokens * args.pairs_per_token;
  const auto expert_of = [&](int64_t pair) { return args.has_experts ? args.expert_ids[pair] : 0; };
  std::fill_n(ends, args.experts, 0);
  for (int64_t pair = first_pair; pair < end_pair; ++pair) {
    if (expert_of(pair) >= 0) ++ends[expert_of(pair)];
  }
  Share* share = shares;
  for (int64_t expert = 0, first = 0; expert < args.experts; ++expert) {
    int64_t left = std::exchange(ends[expert], first);
    for (int64_t parts = ceil_div(left, kMaxBatch); parts > 0; --parts, ++share) {
      *share = {expert, first, ceil_div(left, parts)};
      first += share->count;
      left -= share->count;
    }
  }
  for (int64_t pair = first_pair; pair < end_pair; ++pair) {
    if (expert_of(pair) >= 0) {
      pairs[ends[expert_of(pair)]++] = {pair / args.pairs_per_token - first_token, pair};
    } else {
      memset(args.out.row(pair), 0, args.out.row_bytes());
    }
  }
  return {shares, share};
}

}  // namespace

size_t gemm_scratch_bytes(const GemmSteps& gemm, const MatmulArgs& args) { return Pass(gemm, args).bytes; }

void run_gemm(const GemmSteps& gemm, const MatmulArgs& args, const Queue& queue) {
  check_expert_ids(args);
  const Pass pass(gemm, args);
  auto* pairs = reinterpret_cast<Pairing*>(queue.scratch + pass.pairs_at);
  const int64_t panels = ceil_div(args.out.width, kPanelRows);
  for (int64_t first_token = 0; first_token < args.x.count; first_token += pass.tokens) {
    const Prepared prepared{queue.scratch, min_of(pass.tokens, args.x.count - first_token), args.x.width};
    parallel_for(queue, prepared.tokens, 4 * args.x.width, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token)
        gemm.prepare(prepared, token, args.x.row(first_token + token), args.x.dtype);
    });
    const auto shares =
        route(args, first_token, prepared.tokens, pairs, reinterpret_cast<Share*>(queue.scratch + pass.shares_at),
              reinterpret_cast<int64_t*>(queue.scratch + pass.ends_at));
    if (shares.empty()) continue;

    const auto count = static_cast<int64_t>(shares.size());
    const int64_t usual_batch = prepared.tokens * args.pairs_per_token / count;
    const int64_t cost = kPanelRows * max_of(args.weight.bytes.width, usual_batch * args.x.width / 4);
    parallel_for(queue, count * panels, cost, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin / panels; index * panels < end; ++index) {
        const Share& share = shares[index];
        gemm.multiply({args.matrix(share.expert), args.out, prepared, pairs + share.first, share.count},
                      max_of<int64_t>(begin - index * panels, 0), min_of(end - index * panels, panels));
      }
    });
  }
}

}  // namespace ferrule::cpu
