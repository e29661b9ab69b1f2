// The kernels on matrix tiles: GEMM, attention, the indexer and the delta rule. Each kind of tile is built in a file of
// its own, since each compiles only for some GPUs.
#pragma once

#include "backends/simt/deltanet/delta_chunks.h"
#include "backends/simt/gemm/tiled_gemm.h"
#include "backends/simt/mla/index_scores.h"
#include "backends/simt/mla/merge_shares.h"

namespace ferrule::intel {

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
