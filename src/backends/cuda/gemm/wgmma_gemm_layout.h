// What the host and the kernels of Hopper's dequantising GEMM agree on.
//
// A warp group multiplies 64 weight rows with a tile of tokens. A team is up to four warp groups with different rows,
// which share a ring of tokens. K is split among the teams of a block and the blocks of a cluster: each takes every
// n-th chunk, so that together they read long runs of each row. Shared memory has:
//
//     [team][stage][atom of 64 values][token]    the rings of tokens, swizzled
//     [warp]                                     the rings of weights
//     [team]                                     the barriers of the rings of tokens
//
// At the end, the teams' partial sums take the place of the rings.
#pragma once

#include "backends/cuda/gemm/token_tiles.h"

namespace ferrule::cuda {

inline constexpr int kAtomValues = 64;
inline constexpr int kGroupRows = 4 * kTileRows;
inline constexpr int kMaxTokenStages = 8;
/// Floats after each token's partial sums, which put a warp's stores on different banks.
inline constexpr int kSumPadding = 4;

struct WgmmaGemmArgs {
  WeightSource source;
  TensorMap tokens;
  TileWork work;
  Rows out;
  Divisor splits;  // The blocks of a cluster.
  Divisor row_tiles;
  int team_shift;      // A block has 1 << this many teams.
  int parts;           // Of K: the teams of a cluster.
  uint32_t last_warp;  // Of a team.
  int group_shift;     // A team has 1 << this many warp groups.
  int box_tokens;      // Those of a tile that are copied. The sums of the others are never used.
  int token_stages;
  int barriers_at;
};

/// The kernel for one format and tile.
struct WgmmaGemmKernel {
  int most_groups;  // Warp groups in a block.
  int stage_atoms;
  int stage_pitch;
  int warp_bytes;
  int team_bytes;
  void (*launch)(const WgmmaGemmArgs& args, const simt::Grid& grid, const Queue& queue);
};

/// Built for each size of tile in a file of its own.
template <int kTokens>
WgmmaGemmKernel wgmma_gemm_kernel(QuantType type);

}  // namespace ferrule::cuda
