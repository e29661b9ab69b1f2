// What the host and the kernels of the dequantising GEMM agree on.
//
// A block multiplies a tile of tokens with 16 weight rows for each of its warps, 128 values of K at a step. In a step,
// the four threads that share a row of a fragment each dequantise a whole slice. That takes the values out of order, so
// the tokens are first arranged in the same order, as the 8 x 8 matrices that the tensor cores read:
//
//     [tile][step][8 tokens][16 matrices][token][4 slices][values 2 * matrix and 2 * matrix + 1]
#pragma once

#include "backends/cuda/gemm/token_tiles.h"

namespace ferrule::cuda {

inline constexpr int kMatrixBytes = 128;
inline constexpr int kOctetBytes = 8 * kStepValues * 2;  // Of 8 tokens, in a step.

struct DequantGemmArgs {
  WeightSource source;
  TileWork work;
  Divisor row_tiles;
  Divisor splits;
  int split_steps;

  /// With split-K, dense fp32 partial sums: those of all pairs for the first split, and so on.
  Rows out;
  bool stores_pairs;  // Two adjacent results can go in one store.
};

/// The kernel for one format and tile.
struct DequantGemmKernel {
  int header_bytes;
  int stage_pitch;
  int warp_ring_bytes;
  void (*launch)(const DequantGemmArgs& args, const simt::Grid& grid, const Queue& queue);
};

/// Built for tiles of 64 and 128 tokens, each in a file of its own.
template <int kTokens>
DequantGemmKernel dequant_gemm_kernel(QuantType type);

}  // namespace ferrule::cuda
