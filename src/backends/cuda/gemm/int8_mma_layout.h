// What the host and the kernels of the int8 MMA GEMM agree on.
//
// A block multiplies up to 16 tokens with 32 weight rows, and its warps take alternate chunks of K. So there is no
// split-K across blocks. Tokens are quantised to int8, in groups of the format's size. A step of 8 tokens is:
//
//     [2 pairs of slices][32 lanes][2 slices][2 words]      each lane's fragments of the B operand
//     [groups][4 pairs of tokens][2 scales, 2 terms]        floats
#pragma once

#include "backends/cuda/gemm/token_tiles.h"

namespace ferrule::cuda {

inline constexpr int kInt8MmaRows = 2 * kTileRows;
inline constexpr int kOctetCodeBytes = 8 * kStepValues;

FERRULE_HOST_INLINE constexpr int int8_octet_bytes(int group_size) {
  return kOctetCodeBytes + kStepValues / group_size * 64;
}

struct Int8MmaArgs {
  WeightSource source;
  TileWork work;
  Divisor row_groups;
  Rows out;
};

/// The kernel for one format and tile.
struct Int8MmaKernel {
  int group_size;
  /// A term is `term_base + term_factor * the sum of the group's codes`.
  float term_base;
  float term_factor;
  int sm_warps;  // The warps of this kernel that an SM has registers for.
  int stage_pitch;
  int warp_bytes;
  void (*launch)(const Int8MmaArgs& args, const simt::Grid& grid, const Queue& queue);
};

/// Built for tiles of 8 and 16 tokens, each in a file of its own.
template <int kTokens>
Int8MmaKernel int8_mma_kernel(QuantType type);

}  // namespace ferrule::cuda
