// Chooses how Hopper's dequantising GEMM divides its work, by a model of its time.
#pragma once

#include "backends/cuda/gemm/wgmma_gemm_layout.h"

namespace ferrule::cuda {

struct WgmmaTiling {
  WgmmaGemmKernel kernel;
  int tile_size;
  int box_tokens;
  int group_shift;
  int team_shift;
  int blocks_per_sm;
  int token_stages = 0;  // 0 if it does not fit the shared memory.
  int splits = 1;

  static WgmmaTiling best_for(const MatmulArgs& args, const Queue& queue);

  int rows() const { return kGroupRows << group_shift; }
  int warp_groups() const { return 1 << (group_shift + team_shift); }
  int parts() const { return splits << team_shift; }
  int barriers_at() const;
  int local_bytes() const { return barriers_at() + (kernel.team_bytes << team_shift); }
};

}  // namespace ferrule::cuda
