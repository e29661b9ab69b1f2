// The kernels on matrix tiles: GEMM, attention, the indexer and the delta rule. Each kind of tile is built in a file of
// its own, since each compiles only for some GPUs.
#pragma once

#include "backends/simt/deltanet/delta_chunks.h"
#include "backends/simt/gemm/tiled_gemm.h"
#include "backends/simt/mla/index_scores.h"
#include "backends/simt/mla/merge_shares.h"

namespace ferrule::intel {

/// Up to 8 tokens for a matrix, a GEMV that reads the matrix again for each is taken to cost less than a GEMM.
inline bool prefers_gemv(const MatmulArgs& args, const Queue& queue) {
  return queue.is_batch_invariant || args.out.count <= 8 * args.experts;
}

using Choose = decltype(Backend::choose);

/// Among all the kernels of one sub-group width.
template <int kLanes>
Kernel choose(int args_kind, const void* args, const Queue& queue);

/// Among the kernels with 2D block loads. The kernel is empty for a call that they do not take.
Kernel choose_xmx2d(int args_kind, const void* args, const Queue& queue);

/// The delta rule for those sequences of a call in chunks that are shorter than a chunk.
void step_short_sequences(const DeltaRuleArgs& args, const Queue& queue);

using Gemm = void (*)(const simt::TiledGemmArgs& args, const Queue& queue);

template <int kLanes>
void sub_group_gemm(const simt::TiledGemmArgs& args, const Queue& queue);

template <int kColumns>
void xmx_gemm(const simt::TiledGemmArgs& args, const Queue& queue);

template <class Args>
using Flash = void (*)(const simt::FlashWork<Args>& work, const Queue& queue);

template <int kLanes, class T, class Args>
void sub_group_flash(const simt::FlashWork<Args>& work, const Queue& queue);

template <int kColumns, class Args>
void xmx_flash(const simt::FlashWork<Args>& work, const Queue& queue);

template <int kColumns>
void xmx_index(const simt::IndexBatch& batch, const Queue& queue);

template <int kColumns>
void xmx_chunks(const simt::DeltaChunks& chunks, const Queue& queue);

}  // namespace ferrule::intel
