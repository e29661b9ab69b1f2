#include "backends/cuda/gemm/wgmma_gemm_tiling.h"

#include <bit>
#include <cmath>

#include "backends/cuda/devices.h"
#include "formats/all.h"

namespace ferrule::cuda {
namespace {

struct TileSize {
  int tokens;
  WgmmaGemmKernel (*kernel)(QuantType type);
  float microseconds;  // That an H100's SM takes for 64 rows by 256 values.
};

constexpr TileSize kTileSizes[] = {{32, wgmma_gemm_kernel<32>, 0.55F},
                                   {64, wgmma_gemm_kernel<64>, 0.63F},
                                   {128, wgmma_gemm_kernel<128>, 0.82F},
                                   {256, wgmma_gemm_kernel<256>, 1.36F}};

struct BlockShape {
  int group_shift;
  int team_shift;
  int blocks_per_sm;
};

constexpr BlockShape kBlockShapes[] = {{0, 1, 1}, {1, 0, 1}, {1, 1, 1}, {0, 1, 2}, {1, 0, 2}, {0, 2, 1}};

int chunks_of(const MatmulArgs& args) { return static_cast<int>(ceil_div(args.x.width, kSplitValues)); }

/// The parts of K set the order of the sums. These depend on the weight alone, and fill the GPU for a few tokens.
int invariant_parts(const MatmulArgs& args, const simt::Limits& limits) {
  constexpr int kUsualExperts = 4;
  const int64_t groups = ceil_div(args.out.width, kGroupRows) * (args.has_experts ? kUsualExperts : 1);
  const int64_t wanted = min_of<int64_t>(ceil_div<int64_t>(limits.cores * 3 / 2, groups), ceil_div(chunks_of(args), 4));
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(min_of<int64_t>(wanted, kMaxCluster))));
}

void fit_stages(WgmmaTiling& tiling, const simt::Limits& limits) {
  const int room = shared_bytes_each(limits, tiling.blocks_per_sm);
  if (tiling.warp_groups() * tiling.blocks_per_sm > tiling.kernel.most_groups) return;
  // A stage is released one atom late, so two stages of one atom would hide no latency.
  const int least = tiling.kernel.stage_atoms == 1 ? 3 : 2;
  tiling.token_stages = max_of(kMaxTokenStages / tiling.kernel.stage_atoms, 3);
  while (tiling.token_stages >= least && tiling.local_bytes() > room) --tiling.token_stages;
  if (tiling.token_stages < least) tiling.token_stages = 0;
}

float microseconds(const WgmmaTiling& tiling, const TileSize& size, const MatmulArgs& args, const Queue& queue) {
  const int64_t tiles = args.has_experts ? min_of(args.experts, args.out.count) *
                                               ceil_div(max_of<int64_t>(busy_share(args) * 5 / 8, 1), size.tokens)
                                         : ceil_div(args.out.count, size.tokens);
  const int64_t blocks = tiles * ceil_div(args.out.width, tiling.rows()) * tiling.splits;
  const int places = cluster_places(queue, tiling.splits, tiling.blocks_per_sm);
  if (places == 0) return INFINITY;
  const auto waves = static_cast<float>(ceil_div(blocks, places));
  // With few rows to a team, its tokens take much of L2's bandwidth.
  float step = size.microseconds * (tiling.group_shift == 0 ? 1 + static_cast<float>(size.tokens) / 1600 : 1);
  // Dequantising for few tokens needs 16 warps to hide its latency. Float weights stream best to one team.
  const int groups = tiling.blocks_per_sm * tiling.warp_groups();
  if (formats::is_float_type(args.weight.type)) {
    step *= groups > 2 || tiling.team_shift > 0 ? 1.3F : 1;
  } else if (groups == 2 && size.tokens == 32) {
    step *= 1.1F;
  }
  const float mainloop = step * static_cast<float>(groups * ceil_div(chunks_of(args), tiling.parts()));
  const float epilogue = static_cast<float>(tiling.box_tokens * tiling.rows() << tiling.team_shift) / 8000;
  const float start = 3 + 0.3F * static_cast<float>(tiling.warp_groups()) +
                      (tiling.splits > 1 ? 1 + 0.1F * static_cast<float>(tiling.splits) : 0);
  // Of two blocks on an SM, one multiplies while the other starts or ends.
  return waves * mainloop + (start + epilogue) * (tiling.blocks_per_sm == 1 ? waves : 1 + waves * 0.4F);
}

}  // namespace

int WgmmaTiling::barriers_at() const {
  constexpr int kAtomRowBytes = 2 * kAtomValues;
  const int tokens = token_stages * kernel.stage_atoms * box_tokens * kAtomRowBytes << team_shift;
  const int sums = box_tokens * (rows() + kSumPadding) * static_cast<int>(sizeof(float)) << team_shift;
  // `wgmma` reads a whole tile's rows of the last atom.
  return max_of(tokens + max_of(4 * warp_groups() * kernel.warp_bytes, (tile_size - box_tokens) * kAtomRowBytes), sums);
}

WgmmaTiling WgmmaTiling::best_for(const MatmulArgs& args, const Queue& queue) {
  const simt::Limits& limits = facts(queue.device).limits;
  const int parts = queue.is_batch_invariant ? invariant_parts(args, limits) : 0;
  WgmmaTiling best{};
  float least = INFINITY;
  for (const TileSize& size : kTileSizes) {
    const WgmmaGemmKernel kernel = size.kernel(args.weight.type);
    const auto box_tokens = static_cast<int>(min_of<int64_t>(size.tokens, round_up(args.out.count, 8)));
    for (const BlockShape& shape : kBlockShapes) {
      WgmmaTiling tiling{kernel, size.tokens, box_tokens, shape.group_shift, shape.team_shift, shape.blocks_per_sm};
      fit_stages(tiling, limits);
      for (; tiling.token_stages > 0 && tiling.splits <= kMaxCluster; tiling.splits *= 2) {
        const float time = parts == 0 || parts == tiling.parts() ? microseconds(tiling, size, args, queue) : INFINITY;
        if (time >= least) continue;
        least = time;
        best = tiling;
      }
    }
    if (size.tokens >= busy_share(args) && best.token_stages > 0) break;
  }
  return best;
}

}  // namespace ferrule::cuda
