// The `Mainloop` of tiled_gemm.h on tensor cores, through WMMA, and the choice of its tile: 128 tokens by 128 rows by
// 64 of K in two stages, or 64 by 32 by 128 in three.
#pragma once

#include <cuda_bf16.h>
#include <mma.h>

#include "backends/cuda/simt_layer.cuh"
#include "backends/simt/gemm/dequantize_then_gemm.h"

namespace ferrule::cuda {

namespace wmma = nvcuda::wmma;

template <class Shape>
class TensorCoreMainloop : public Shape {
 public:
  FERRULE_INLINE explicit TensorCoreMainloop(const Simt& /*simt*/) {
    for_each_fragment([&](int down, int across) { wmma::fill_fragment(sums_[down][across], 0.0F); });
  }

  FERRULE_INLINE void add(const Simt& /*simt*/, const BFloat16* x, const BFloat16* weight, int pitch) {
    FERRULE_UNROLL
    for (int depth = 0; depth < Shape::kDepth; depth += kSide) {
      Fragment<wmma::matrix_a, wmma::row_major> tokens[kFragmentsDown];
      Fragment<wmma::matrix_b, wmma::col_major> rows[kFragmentsAcross];
      load(tokens, x + depth, pitch);
      load(rows, weight + depth, pitch);
      for_each_fragment([&](int down, int across) {
        wmma::mma_sync(sums_[down][across], tokens[down], rows[across], sums_[down][across]);
      });
    }
  }

  FERRULE_INLINE void store(const Simt& /*simt*/, float* sums) const {
    for_each_fragment([&](int down, int across) {
      wmma::store_matrix_sync(sums + (down * Shape::kRows + across) * kSide, sums_[down][across], Shape::kRows,
                              wmma::mem_row_major);
    });
  }

 private:
  static constexpr int kSide = 16;
  static constexpr int kFragmentsDown = Shape::kTokens / kSide;
  static constexpr int kFragmentsAcross = Shape::kRows / kSide;

  template <class Use, class Order>
  using Fragment = wmma::fragment<Use, kSide, kSide, kSide, __nv_bfloat16, Order>;

  template <class Operand, int kCount>
  static FERRULE_INLINE void load(Operand (&fragments)[kCount], const BFloat16* values, int pitch) {
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      wmma::load_matrix_sync(fragments[i], reinterpret_cast<const __nv_bfloat16*>(values) + i * kSide * pitch, pitch);
    }
  }

  template <class Visit>
  static FERRULE_INLINE void for_each_fragment(const Visit& visit) {
    FERRULE_UNROLL
    for (int i = 0; i < kFragmentsDown * kFragmentsAcross; ++i) visit(i / kFragmentsAcross, i % kFragmentsAcross);
  }

  wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float> sums_[kFragmentsDown][kFragmentsAcross];
};

// A warp's share of each tile. Both tiles fit in the 99 KiB of shared memory that the smallest Ampere GPUs have.
struct LargeTile {
  static constexpr int kTokens = 64, kRows = 32, kDown = 2, kAcross = 4, kDepth = 64, kStages = 2;
};
struct SmallTile {
  static constexpr int kTokens = 16, kRows = 16, kDown = 4, kAcross = 2, kDepth = 128, kStages = 3;
};

/// Takes small tiles where large ones would leave most SMs idle, or most of an expert's tile empty.
inline void tensor_core_gemm(const simt::TiledGemmArgs& args, const Queue& queue) {
  using Large = simt::TiledGemm<Simt, TensorCoreMainloop<LargeTile>>;
  using Small = simt::TiledGemm<Simt, TensorCoreMainloop<SmallTile>>;
  const bool fills_large = args.routes.tiles == nullptr && 2 * Large::groups(args) > Simt::limits(queue).cores;
  (fills_large ? Large::launch : Small::launch)(args, queue);
}

}  // namespace ferrule::cuda
