#include "backends/cpu/gemm/driver.h"

#include "backends/cpu/gemm/expert_shares.h"
#include "formats/all.h"
#include "kernel/host.h"

namespace ferrule::cpu {
namespace {

/// The tokens in a pass, and the parts of its scratch.
struct Pass {
  int64_t tokens;
  size_t shares_at;
  size_t bytes;

  Pass(const GemmSteps& gemm, const MatmulArgs& args) {
    // Experts get few tokens each, so a pass takes as many as the workspace allows.
    constexpr size_t kPassBytes = 128 << 20;
    const size_t token_bytes = gemm.prepared_bytes(2, args.x.width) - gemm.prepared_bytes(1, args.x.width) +
                               args.pairs_per_token * (sizeof(Pairing) + sizeof(Share));
    const auto fitting = static_cast<int64_t>(max_of<size_t>(kPassBytes / token_bytes, 1));
    const int64_t most = args.has_experts ? fitting : min_of(fitting, gemm.batch_tokens);
    tokens = ceil_div(args.x.count, ceil_div(args.x.count, most));
    shares_at = round_up(gemm.prepared_bytes(tokens, args.x.width), kCacheLine);
    bytes = shares_at + ExpertShares::bytes(args, tokens);
  }
};

/// The panels that a thread takes at least. It reads all of a share's tokens for them, and if those overflow L2, that
/// takes longer than multiplying one panel.
int64_t least_panels(const GemmSteps& gemm, const MatmulArgs& args, const ExpertShares& routed, const Queue& queue) {
  if (gemm.prepared_bytes(routed.pair_count / std::ssize(routed.shares), args.x.width) <= kL2Bytes) return 1;
  const int64_t panels = std::ssize(routed.shares) * ceil_div(args.out.width, kPanelRows);
  // As many units for each thread, and at least two.
  const int64_t threads = queue.threads->count();
  return ceil_div(panels, threads * max_of<int64_t>(ceil_div(panels, threads * kRowChunkPanels), 2));
}

void prepare_range(const GemmSteps& gemm, const Prepared& prepared, const Rows& x, int64_t first, int64_t token,
                   int64_t end_token) {
  for (; gemm.prepare_group != nullptr && token + kPreparedGroup <= end_token; token += kPreparedGroup) {
    const uint8_t* rows[kPreparedGroup];
    for (int64_t i = 0; i < kPreparedGroup; ++i) rows[i] = x.row(first + token + i);
    gemm.prepare_group(prepared, token, rows);
  }
  for (; token < end_token; ++token) gemm.prepare(prepared, token, x.row(first + token), x.dtype);
}

void prepare_tokens(const GemmSteps& gemm, const Prepared& prepared, const Rows& x, int64_t first, const Queue& queue) {
  const int64_t unit = gemm.prepare_group != nullptr ? kPreparedGroup : 1;
  parallel_for(queue, ceil_div(prepared.tokens, unit), 4 * unit * x.width, [&](int64_t begin, int64_t end) {
    prepare_range(gemm, prepared, x, first, begin * unit, min_of(end * unit, prepared.tokens));
  });
}

constexpr int64_t kOwnTokens = 3 * kPreparedGroup;
constexpr size_t kOwnBytes = 256 << 10;

/// On a small matrix, passing prepared tokens between cores costs more than each core's reading the whole weight.
bool shares_out_tokens(const GemmSteps& gemm, const MatmulArgs& args, const Queue& queue) {
  constexpr int64_t kSmallBytes = 4 << 20;
  return gemm.prepare_group != nullptr && !args.has_experts &&
         args.x.count >= 4 * kOwnTokens * queue.threads->count() &&
         args.out.width * args.weight.bytes.width <= kSmallBytes &&
         gemm.prepared_bytes(kOwnTokens, args.x.width) <= kOwnBytes;
}

void multiply_own_tokens(const GemmSteps& gemm, const MatmulArgs& args, int64_t first, const Queue& queue) {
  alignas(kCacheLine) uint8_t room[kOwnBytes];
  const Prepared prepared{room, min_of(kOwnTokens, args.x.count - first), args.x.width};
  prepare_range(gemm, prepared, args.x, first, 0, prepared.tokens);
  Pairing pairs[kOwnTokens];
  for (int64_t i = 0; i < prepared.tokens; ++i) pairs[i] = {i, first + i};
  gemm.multiply({args.matrix(0), args.out, prepared, pairs, prepared.tokens, queue.is_batch_invariant}, 0,
                ceil_div(args.out.width, kPanelRows));
}

}  // namespace

const MatmulArgs* quantized_product(int args_kind, const void* args, int64_t least_tokens) {
  if (args_kind != kArgsKind<MatmulArgs>) return nullptr;
  const auto* product = static_cast<const MatmulArgs*>(args);
  return !formats::is_float_type(product->weight.type) && product->out.count >= least_tokens * product->experts
             ? product
             : nullptr;
}

size_t gemm_scratch_bytes(const GemmSteps& gemm, const MatmulArgs& args) { return Pass(gemm, args).bytes; }

void run_gemm(const GemmSteps& gemm, const MatmulArgs& args, const Queue& queue) {
  check_expert_ids(args);
  if (shares_out_tokens(gemm, args, queue)) {
    const int64_t cost = kOwnTokens * args.out.width * args.x.width;
    return parallel_for(queue, ceil_div(args.x.count, kOwnTokens), cost, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) multiply_own_tokens(gemm, args, block * kOwnTokens, queue);
    });
  }
  const Pass pass(gemm, args);
  const int64_t panels = ceil_div(args.out.width, kPanelRows);
  for (int64_t first_token = 0; first_token < args.x.count; first_token += pass.tokens) {
    const Prepared prepared{queue.scratch, min_of(pass.tokens, args.x.count - first_token), args.x.width};
    prepare_tokens(gemm, prepared, args.x, first_token, queue);
    const ExpertShares routed(args, first_token, prepared.tokens, queue.scratch + pass.shares_at, gemm.batch_tokens);
    for (int64_t i = 0, pair = first_token * args.pairs_per_token; args.has_experts && i < routed.pair_count; ++i) {
      if (args.expert_ids[pair + i] < 0) memset(args.out.row(pair + i), 0, args.out.row_bytes());
    }
    if (routed.shares.empty()) continue;
    const int64_t unit = least_panels(gemm, args, routed, queue);
    routed.for_each_range(queue, ceil_div(panels, unit), unit * kPanelRows * routed.row_cost(args),
                          [&](const Share& share, int64_t begin, int64_t end) {
                            gemm.multiply({args.matrix(share.expert), args.out, prepared, routed.pairs + share.first,
                                           share.count, queue.is_batch_invariant},
                                          begin * unit, min_of(end * unit, panels));
                          });
  }
}

}  // namespace ferrule::cpu
