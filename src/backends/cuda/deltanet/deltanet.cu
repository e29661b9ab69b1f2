// The convolution, and the choice among the delta rule's kernels on tensor cores.
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/deltanet/fused_scan.cuh"
#include "backends/cuda/deltanet/mma_solve.cuh"
#include "backends/cuda/deltanet/wgmma_scan.cuh"
#include "backends/cuda/primitives/mma_tile.cuh"
#include "backends/simt/deltanet/conv.h"
#include "backends/simt/deltanet/delta_rule.h"

namespace ferrule::cuda {
namespace {

using simt::DeltaChunks;
using Rule = simt::DeltaRule<Simt>;

bool suits_wgmma(const DeltaRuleArgs& args, const Queue& queue) {
  const int key_heads = args.heads / args.heads_a_key;
  return DeltaChunks::suit(args, queue) && args.key_size() == kChunkKeySize && args.value_size() % kStripRows == 0 &&
         args.out.aligned_to(16) && args.state.aligned_to(16) &&
         DeltaChunks{args, nullptr}.count() * 2 * kChunkTokens <= INT32_MAX && has_wgmma_code(queue) &&
         map_heads(args.k, key_heads, kChunkTokens, queue) && map_heads(args.q, key_heads, kChunkTokens, queue) &&
         map_heads(args.v, args.heads, kChunkTokens, queue);
}

/// The fused kernel gives the same bits, and takes longer for a chunk. So it needs many long sequences.
bool prefers_fusion(const DeltaRuleArgs& args, const Queue& queue) {
  const TokenRuns& runs = args.pool.runs;
  return !args.gates_channels() && 2 * runs.count * args.heads > Simt::limits(queue).cores &&
         runs.tokens >= 2 * kChunkTokens * runs.count;
}

/// In fp16 there are copies of the keys and queries, as for KDA.
size_t chunk_bytes(const DeltaChunks& chunks) { return chunks.scratch_bytes(chunks.args.q.dtype == DType::kFloat16); }

template <class T>
void solve_and_scan(const DeltaChunks& chunks, const Queue& queue) {
  Segments segments = Segments::best_for(chunks.args, queue);
  segments.states = reinterpret_cast<float*>(queue.scratch + chunk_bytes(chunks));
  if (chunks.args.gates_channels()) {
    simt::SolveChannels<Simt, MmaTile<BFloat16>>::launch(chunks, queue);
    return WgmmaScan<T, true>::launch(chunks, segments, queue);
  }
  MmaSolve<T>::launch(chunks, queue);
  WgmmaScan<T, false>::launch(chunks, segments, queue);
}

}  // namespace

Kernel causal_conv(const ConvArgs& args) { return simt::conv_kernel<Simt, 4>(args); }

Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue) {
  if (!suits_wgmma(args, queue)) return mma_delta_rule(args, queue);
  return for_half_type(args.q.dtype, [&]<class T>(T) {
    if (prefers_fusion(args, queue)) return Rule::kernel<FusedScan<T>::launch>("fused_chunks", args, queue, 0);
    const size_t bytes = chunk_bytes({args, nullptr}) + Segments::best_for(args, queue).bytes(args);
    return Rule::kernel<solve_and_scan<T>>("wgmma_chunks", args, queue, bytes);
  });
}

Kernel mma_delta_rule(const DeltaRuleArgs& args, const Queue& queue) {
  return Rule::kernel<simt::run_delta_chunks<Simt, MmaTile<BFloat16>>>("mma_chunks", args, queue);
}

}  // namespace ferrule::cuda
