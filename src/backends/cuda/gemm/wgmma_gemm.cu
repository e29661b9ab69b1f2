// The plan and the launches of Hopper's dequantising GEMM: sort the pairs by expert, gather the tokens if TMA cannot
// read them where they are, and multiply.
#include <stdexcept>

#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/wgmma_gemm_tiling.h"
#include "backends/cuda/primitives/wgmma.cuh"
#include "backends/simt/primitives/floats.h"
#include "formats/all.h"
#include "kernel/define.h"

namespace ferrule::cuda {

/// Copies each tile's tokens to dense rows of 16-bit values. A block takes 8 tokens by 1024 values.
struct GatherTokens {
  static constexpr int kMaxThreads = 8 * Simt::kLanes;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kRuns = 4;
  static constexpr int kValues = kRuns * Simt::kLanes * simt::kPack;
  TileWork work;
  Rows x;
  Rows to;
  int64_t pairs_per_token;
  Divisor spans;
  Divisor octets;

  static void launch(const MatmulArgs& args, const TileWork& work, const Rows& to, const Queue& queue) {
    const GatherTokens kernel{work,
                              args.x,
                              to,
                              args.pairs_per_token,
                              Divisor::of(ceil_div(work.width, kValues)),
                              Divisor::of(work.routes.tile_size / 8)};
    Simt::launch(queue, {int64_t{work.tiles} * kernel.octets.value * kernel.spans.value, kMaxThreads}, kernel);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const uint32_t octet = spans.divide(blockIdx.x);
    const uint32_t tile_index = octets.divide(octet);
    const auto place = static_cast<int>(8 * (octet - tile_index * octets.value)) + Simt::sub_group();
    const auto first = static_cast<int>(blockIdx.x - octet * spans.value) * kValues + Simt::lane() * simt::kPack;
    Simt::await_earlier_kernels();
    const simt::PairTile tile = work.tile(tile_index);
    if (place >= tile.count) return;
    const uint8_t* from = x.row(divide(work.routes.pair(tile.first + place), pairs_per_token));
    uint8_t* row = to.row(int64_t{8} * octet + Simt::sub_group());
    simt::Bytes16 runs[kRuns];
    const auto for_each_run = [&](const auto& visit) FERRULE_INLINE_LAMBDA {
      FERRULE_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        if (const int at = first + i * Simt::kLanes * simt::kPack; at < work.width) visit(runs[i], at);
      }
    };
    if (x.dtype == to.dtype && simt::is_aligned(from)) {
      for_each_run([&](simt::Bytes16& run, int at) { run = Simt::load16(from + 2 * at); });
    } else {
      for_each_run([&](simt::Bytes16& run, int at) {
        const simt::Pack values = simt::load_floats<simt::kPack>(simt, from, x.dtype, at);
        run = to.dtype == DType::kFloat16 ? simt::Stored<Half, simt::kPack>::round(values).pieces[0]
                                          : simt::as_operand(values).pieces[0];
      });
    }
    for_each_run([&](const simt::Bytes16& run, int at) { Simt::store16(row + 2 * at, run); });
  }
};

namespace {

DType operand_type(const MatmulArgs& args) {
  return args.weight.type == QuantType::kF16 ? DType::kFloat16 : DType::kBFloat16;
}

bool needs_gather(const MatmulArgs& args) {
  const Rows& x = args.x;
  return args.has_experts || x.dtype != operand_type(args) || x.levels > 1 || !x.in_whole_pieces() ||
         (x.count > 1 && x.pitches[0] < x.row_bytes());
}

TileLaunches launches_of(const MatmulArgs& args, const WgmmaTiling& tiling) {
  return {args, tiling.tile_size, needs_gather(args) ? tiling.tile_size * kStepValues * 2 : 0};
}

void run_wgmma_gemm(const MatmulArgs& args, const Queue& queue) {
  const WgmmaTiling tiling = WgmmaTiling::best_for(args, queue);
  const auto source = WeightSource::of(args, tiling.kernel.stage_pitch, kTileRows, queue);
  const int64_t row_tiles = ceil_div(args.out.width, tiling.rows());
  launches_of(args, tiling).for_each<Simt>(queue, [&](const TileWork& work) {
    Rows tokens = args.x;
    if (needs_gather(args)) {
      tokens = Rows::dense(work.prepared, operand_type(args), int64_t{work.tiles} * tiling.tile_size, work.width);
      GatherTokens::launch(args, work, tokens, queue);
    } else {
      const int64_t first = work.routes.first_pair + int64_t{work.first_tile} * tiling.tile_size;
      tokens.data = tokens.row(first);
      tokens.count = min_of(tokens.count - first, int64_t{work.tiles} * tiling.tile_size);
    }
    const std::optional<TensorMap> map = map_rows(tokens, tiling.box_tokens, queue);
    if (!map) throw std::runtime_error("the driver refused to describe the tokens");
    // Extra shared memory caps the blocks on an SM. Otherwise those that finish the previous kernel first take too
    // many.
    const int least_bytes = shared_bytes_each(Simt::limits(queue), tiling.blocks_per_sm + 1) + kReservedBytes;
    tiling.kernel.launch({source, *map, work, args.out, Divisor::of(tiling.splits), Divisor::of(row_tiles),
                          tiling.team_shift, tiling.parts(), (4U << tiling.group_shift) - 1, tiling.group_shift,
                          tiling.box_tokens, tiling.token_stages, tiling.barriers_at()},
                         {work.tiles * row_tiles * tiling.splits, tiling.warp_groups() * kWarpGroup,
                          max_of(tiling.local_bytes(), least_bytes)},
                         queue);
  });
}

}  // namespace

Kernel wgmma_gemm(const MatmulArgs& args, const Queue& queue) {
  if (formats::is_float_type(args.weight.type)) {
    const DType dtype = formats::float_dtype(args.weight.type);
    const bool has_operands = dtype == DType::kBFloat16 || (dtype == DType::kFloat16 && args.x.dtype == dtype);
    if (!has_operands || !map_weight(args, 16, kTileRows, queue)) return {};
  }
  const WgmmaTiling tiling = WgmmaTiling::best_for(args, queue);
  if (tiling.token_stages == 0) return {};
  return make_kernel<run_wgmma_gemm>("wgmma_matmul", launches_of(args, tiling).scratch_bytes());
}

}  // namespace ferrule::cuda
