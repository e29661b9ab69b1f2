// The dequantising GEMM's plan and launches: sort the pairs by expert, arrange the tokens, multiply, and reduce the
// partial sums of split-K.
#include "backends/cuda/gemm/dequant_gemm_layout.h"
#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/prepare_tokens.cuh"
#include "backends/simt/primitives/floats.h"
#include "kernel/define.h"

namespace ferrule::cuda {

/// A thread moves a quarter of each of a token's four slices.
struct ArrangedTokens {
  static constexpr int kLeastTokens = 8;
  static constexpr int kStepWarps = 1;

  static FERRULE_HOST_INLINE int octet_bytes() { return kOctetBytes; }

  static FERRULE_INLINE void write(const Simt& simt, uint8_t* to, const uint8_t* row, DType dtype, int first,
                                   int width) {
    const int quarter = Simt::lane() % 4;
    first += 8 * quarter;
    const auto has_slice = [&](int slice) { return row != nullptr && first + 32 * slice < width; };
    simt::Bytes16 slices[4] = {};
    if (dtype == DType::kBFloat16 && simt::is_aligned(row)) {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (has_slice(i)) slices[i] = Simt::load16(row + sizeof(BFloat16) * (first + 32 * i));
      }
    } else {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (has_slice(i))
          slices[i] = simt::as_operand(simt::load_floats<8>(simt, row, dtype, first + 32 * i)).pieces[0];
      }
    }
    to += Simt::lane() / 4 * 16;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i)
      Simt::store16(to + (4 * quarter + i) * kMatrixBytes, {slices[0][i], slices[1][i], slices[2][i], slices[3][i]});
  }
};

struct SplitKReduction {
  static constexpr int kMaxThreads = 64;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kAtOnce = 8;
  Rows sums;
  int splits;
  Rows out;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const simt::RowRun run = simt::row_run<simt::kPack>(simt, out.width);
    uint8_t* to = out.row(run.row);
    const float* from = sums.row<float>(run.row) + run.first;
    Simt::await_earlier_kernels();
    if (run.row >= out.count) return;
    Array<float, simt::kPack> total{};
    for (int first = 0; first < splits; first += kAtOnce) {
      simt::Stored<float, simt::kPack> parts[kAtOnce] = {};
      FERRULE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < splits) parts[i] = parts[i].load(simt, from + (first + i) * out.count * sums.width);
      }
      FERRULE_UNROLL
      for (const auto& part : parts) total = simt::operator+(total, part.values());
    }
    simt::store_floats(simt, to, out.dtype, run.first, total, run.count);
  }
};

namespace {

struct DequantGemmPlan {
  int tile_size;
  DequantGemmKernel kernel;
  TileLaunches launches;
  int warps;
  int64_t row_tiles;
  int splits = 1;
  Rows sums;  // The partial sums of split-K. They have no address yet.

  DequantGemmPlan(const MatmulArgs& args, const DeviceFacts& device)
      : tile_size(busy_share(args) <= 64 ? 64 : 128),
        kernel((tile_size == 64 ? dequant_gemm_kernel<64> : dequant_gemm_kernel<128>)(args.weight.type)),
        launches(args, tile_size, stage_bytes()) {
    // Blocks of 16 warps halve the traffic in tokens. Two blocks of 8 warps can share an SM.
    warps = args.out.width > 8 * kTileRows ? 16 : 8;
    if (local_bytes() > device.limits.local_bytes) warps = 8;
    const int blocks_per_sm = warps == 8 ? 2 : 1;
    row_tiles = ceil_div(args.out.width, warps * kTileRows);
    if (!args.has_experts) choose_split_k(row_tiles * launches.tiles(), int64_t{device.limits.cores} * blocks_per_sm);
    if (splits > 1)
      sums = Rows::dense(nullptr, DType::kFloat32, splits * args.out.count, round_up(args.out.width, simt::kPack));
  }

  int stage_bytes() const { return tile_size / 8 * kOctetBytes; }
  int split_steps(int count) const { return round_up(ceil_div(launches.steps(), count), kSplitValues / kStepValues); }

  int local_bytes() const { return kernel.header_bytes + warps * kernel.warp_ring_bytes; }

 private:
  /// Chooses split-K where it fills the GPU better. Each split costs a few steps, for its prologue and its partial
  /// sums.
  void choose_split_k(int64_t blocks, int64_t places) {
    constexpr int kMaxSplits = 16;
    constexpr int kMaxWaves = 3;  // Also bounds the memory for partial sums.
    const int overhead = 2 + tile_size / 32;
    const auto cost = [&](int count) {
      return ceil_div(blocks * count, places) * (split_steps(count) + overhead) + (count > 1 ? overhead : 0);
    };
    for (int count = 2; count <= kMaxSplits && blocks * count <= kMaxWaves * places; ++count) {
      if (cost(count) < cost(splits)) splits = count;
    }
  }
};

void run_dequant_gemm(const MatmulArgs& args, const Queue& queue) {
  const DequantGemmPlan plan(args, facts(queue.device));
  Rows sums = plan.sums;
  sums.data = queue.scratch + plan.launches.scratch_bytes();
  const auto source = WeightSource::of(args, plan.kernel.stage_pitch, kTileRows, queue);
  const Rows& out = sums.exists() ? sums : args.out;
  plan.launches.for_each<Simt>(queue, [&](const TileWork& work) {
    PrepareTokens<ArrangedTokens>::launch({}, args, work, queue);
    plan.kernel.launch(
        {source, work, Divisor::of(plan.row_tiles), Divisor::of(plan.splits), plan.split_steps(plan.splits), out,
         out.width % 2 == 0 && out.aligned_to(2 * size_of(out.dtype))},
        {work.tiles * plan.splits * plan.row_tiles, plan.warps * Simt::kLanes, plan.local_bytes()}, queue);
  });
  if (!sums.exists()) return;
  const int64_t runs = args.out.count * ceil_div(args.out.width, simt::kPack);
  Simt::launch(queue, {ceil_div(runs, SplitKReduction::kMaxThreads), SplitKReduction::kMaxThreads},
               SplitKReduction{sums, plan.splits, args.out});
}

}  // namespace

Kernel dequant_gemm(const MatmulArgs& args, const Queue& queue) {
  const DequantGemmPlan plan(args, facts(queue.device));
  return make_kernel<run_dequant_gemm>("fused_matmul",
                                       plan.launches.scratch_bytes() + plan.sums.count * plan.sums.row_bytes());
}

}  // namespace ferrule::cuda
