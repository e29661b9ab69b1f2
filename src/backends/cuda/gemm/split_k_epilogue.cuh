// The epilogue of Hopper's dequantising GEMM, shared by all formats and tiles. It adds the partial sums of a cluster's
// teams in a fixed order, and stores them in runs of 8 rows. A block's sums are [team][token][row].
#pragma once

#include "backends/cuda/gemm/wgmma_gemm_layout.h"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/wgmma.cuh"
#include "backends/simt/primitives/floats.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
namespace ferrule::cuda {

struct SplitKEpilogue {
  const WgmmaGemmArgs& args;
  simt::PairTile tile;
  int64_t first_row;
  int rank;
  float factor;

  static FERRULE_INLINE int pitch(const WgmmaGemmArgs& args) { return (kGroupRows << args.group_shift) + kSumPadding; }

  FERRULE_INLINE void run() const {
    const auto splits = static_cast<int>(args.splits.value);
    splits > 1 ? cluster_barrier() : Simt::barrier();
    // The blocks take turns by warps, so that all of them have work even with few tokens.
    const int first = (Simt::sub_group() * splits + rank) * Simt::kLanes + Simt::lane();
    const int shift = args.group_shift + 3;
    const int row = (first & ((1 << shift) - 1)) * simt::kPack;
    const int step = splits * Simt::threads() >> shift;
    if (first_row + row < args.work.rows) {
      tile.count > step ? add<4, 1>(first >> shift, step, row) : add<1, 4>(first >> shift, step, row);
    }
    __syncwarp();
    if (splits > 1) relaxed_cluster_barrier();  // A block's memory must outlive the others' reads.
  }

 private:
  /// It has the loads of that many tokens and parts in flight.
  template <int kTokens, int kParts>
  FERRULE_INLINE void add(int token, int step, int row) const {
    FERRULE_NO_UNROLL
    for (; token < tile.count; token += kTokens * step) {
      simt::Pack totals[kTokens];
      FERRULE_UNROLL
      for (simt::Pack& total : totals) total = simt::filled<simt::kPack>(simt::result_without(tile.expert));
      FERRULE_NO_UNROLL
      for (int first = 0; first < args.parts; first += kParts) {
        simt::Pack loaded[kTokens * kParts];
        FERRULE_UNROLL
        for (int i = 0; i < kTokens * kParts; ++i)
          loaded[i] = load(min_of(first + i / kTokens, args.parts - 1),
                           min_of(token + i % kTokens * step, tile.count - 1), row);
        FERRULE_UNROLL
        for (int i = 0; i < kTokens * kParts; ++i) {
          if (first + i / kTokens < args.parts) totals[i % kTokens] = simt::operator+(totals[i % kTokens], loaded[i]);
        }
      }
      FERRULE_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        if (token + i * step >= tile.count) break;
        simt::store_floats(Simt{}, args.out.row(args.work.routes.pair(tile.first + token + i * step)), args.out.dtype,
                           first_row + row, simt::operator*(totals[i], simt::filled<simt::kPack>(factor)),
                           args.work.rows - first_row - row);
      }
    }
  }

  FERRULE_INLINE simt::Pack load(int part, int token, int row) const {
    const int team = part & ((1 << args.team_shift) - 1);
    const float* from =
        reinterpret_cast<const float*>(aligned_shared()) + (team * args.box_tokens + token) * pitch(args) + row;
    if (args.splits.value == 1) return simt::Stored<float, simt::kPack>::load(Simt{}, from).values();
    const int block = part >> args.team_shift;
    return bit_cast<simt::Pack>(Array<Array<float, 4>, 2>{load_from(block, from), load_from(block, from + 4)});
  }
};

}  // namespace ferrule::cuda
#endif
