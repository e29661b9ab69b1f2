// The `Mainloop` of tiled_gemm.h for devices with no matrix units. The XMX mainloop has the same tile, so wherever this
// one runs, it tests all of that GEMM but the multiplication.
#pragma once

#include "backends/sycl/matrix_kernels.h"
#include "backends/sycl/simt_layer.h"

namespace ferrule::intel {

/// 64 tokens by 64 rows, in 36 KiB of local (shared) memory. The accumulators of a sub-group (warp) take a quarter of
/// Alchemist's registers.
struct Tile {
  static constexpr int kTokens = 16, kRows = 16, kDown = 4, kAcross = 4, kDepth = 64, kStages = 2;
};

/// A lane keeps one weight row's accumulators, for all of the sub-group's tokens or for half of them.
template <int kLanes>
class SubGroupMainloop : public Tile {
 public:
  FERRULE_INLINE explicit SubGroupMainloop(const Simt<kLanes>& simt)
      : row_(simt.lane() % kRows), first_token_(simt.lane() / kRows * kLaneTokens) {}

  FERRULE_INLINE void add(const Simt<kLanes>& simt, const BFloat16* x, const BFloat16* weight, int pitch) {
    using Run = simt::Stored<BFloat16, 8>;
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < kDepth; depth += 8) {
      const auto weights = Run::load(simt, weight + row_ * pitch + depth).values();
      FERRULE_UNROLL
      for (int token = 0; token < kLaneTokens; ++token) {
        const Run values = Run::load(simt, x + (first_token_ + token) * pitch + depth);
        FERRULE_UNROLL
        for (int i = 0; i < 8; ++i) sums_[token] = simt.fma(values[i], weights[i], sums_[token]);
      }
    }
  }

  FERRULE_INLINE void store(const Simt<kLanes>& /*simt*/, float* sums) const {
    FERRULE_UNROLL
    for (int token = 0; token < kLaneTokens; ++token) sums[(first_token_ + token) * kRows + row_] = sums_[token];
  }

 private:
  static constexpr int kLaneTokens = kTokens * kRows / kLanes;

  int row_;
  int first_token_;
  Array<float, kLaneTokens> sums_{};
};

template <int kLanes>
void sub_group_gemm(const simt::TiledGemmArgs& args, const Queue& queue) {
  simt::TiledGemm<Simt<kLanes>, SubGroupMainloop<kLanes>>::launch(args, queue);
}

}  // namespace ferrule::intel
