// The int8 MMA GEMM's plan and launches: sort the pairs by expert, quantise the tokens, and multiply.
#include "backends/cuda/gemm/int8_mma_layout.h"
#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/prepare_tokens.cuh"
#include "backends/simt/primitives/floats.h"
#include "formats/format.h"
#include "kernel/define.h"
#include "kernel/int8_activations.h"

namespace ferrule::cuda {

/// Quantises tokens to int8. A warp takes only one slice of each token, since the GEMM waits for the slowest thread.
struct Int8Tokens {
  static constexpr int kLeastTokens = 16;  // The GEMM reads every octet of a tile.
  static constexpr int kStepWarps = 4;
  int group_size;
  float term_base;
  float term_factor;

  FERRULE_HOST_INLINE int octet_bytes() const { return int8_octet_bytes(group_size); }

  FERRULE_INLINE void write(const Simt& simt, uint8_t* to, const uint8_t* row, DType dtype, int first,
                            int width) const {
    const int token = Simt::lane() / 4;
    const int quarter = Simt::lane() % 4;
    const int slice = Simt::sub_group();
    first += slice * formats::kSliceSize;
    Array<float, 8> values{};
    if (row != nullptr && first < width) values = simt::load_floats<8>(simt, row, dtype, first + 8 * quarter);

    uint32_t largest = 0;
    FERRULE_UNROLL
    for (int i = 0; i < 8; ++i) largest = max_of(largest, magnitude_bits(values[i]));
    largest = max_of(largest, Simt::shuffle_xor(largest, 1));
    const Int8Scale int8 = int8_scale(max_of(largest, Simt::shuffle_xor(largest, 2)));

    int32_t sum = 0;
    FERRULE_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t codes = 0;
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i)
        codes |= (bit_cast<uint32_t>(Simt::fma(values[4 * half + i], int8.inverse, kRoundingBias)) & 0xffU) << (8 * i);
      sum = Simt::dot4(0x01010101U, codes, sum);
      const int word = 2 * quarter + half;
      reinterpret_cast<uint32_t*>(
          to)[4 * (slice / 2 * Simt::kLanes + 4 * token + word % 4) + slice % 2 * 2 + word / 4] = codes;
    }

    const int sharers = group_size / 8;
    sum += Simt::shuffle_xor(sum, 1);
    if (sharers == 4) sum += Simt::shuffle_xor(sum, 2);
    if (quarter != 0 && quarter != sharers) return;
    const int group = sharers == 4 ? slice : 2 * slice + quarter / 2;
    float* terms = reinterpret_cast<float*>(to + kOctetCodeBytes) + 4 * (4 * group + token / 2) + token % 2;
    terms[0] = int8.scale;
    terms[2] = term_base + term_factor * static_cast<float>(sum);
  }
};

namespace {

struct Int8MmaPlan {
  int tile_size;
  Int8MmaKernel kernel;
  TileLaunches launches;

  Int8MmaPlan(const MatmulArgs& args, const Queue& queue)
      : tile_size(busy_share(args) <= 8 && !queue.is_batch_invariant ? 8 : 16),
        kernel((tile_size == 8 ? int8_mma_kernel<8> : int8_mma_kernel<16>)(args.weight.type)),
        launches(args, tile_size, tile_size / 8 * int8_octet_bytes(kernel.group_size)) {}

  /// Gives each block as many warps as still let all blocks be resident at once, less the warps that would idle.
  simt::Grid grid(int64_t blocks, const simt::Limits& limits) const {
    constexpr int kLeastWarps = 2;
    constexpr int kMostWarps = 16;
    const auto blocks_per_sm =
        static_cast<int>(min_of<int64_t>(ceil_div(blocks, limits.cores), kernel.sm_warps / kLeastWarps));
    const int most = max_of(min_of(shared_bytes_each(limits, blocks_per_sm) / kernel.warp_bytes,
                                   min_of(kernel.sm_warps / blocks_per_sm, kMostWarps)),
                            kLeastWarps);
    const int chunks = launches.steps() * kStepValues / kSplitValues;
    const int warps = ceil_div(chunks, ceil_div(chunks, most));
    // Ask for extra shared memory to cap the blocks per SM. Otherwise the SMs that finish the previous kernel first
    // take too many blocks, and the rest idle.
    return {blocks, warps * Simt::kLanes,
            max_of(warps * kernel.warp_bytes, shared_bytes_each(limits, blocks_per_sm + 1) + kReservedBytes)};
  }
};

void run_int8_mma_gemm(const MatmulArgs& args, const Queue& queue) {
  const Int8MmaPlan plan(args, queue);
  const Int8MmaKernel& kernel = plan.kernel;
  const auto source = WeightSource::of(args, kernel.stage_pitch, kInt8MmaRows, queue);
  const int64_t row_groups = ceil_div(args.out.width, kInt8MmaRows);
  plan.launches.for_each<Simt>(queue, [&](const TileWork& work) {
    PrepareTokens<Int8Tokens>::launch({kernel.group_size, kernel.term_base, kernel.term_factor}, args, work, queue);
    // The number of warps sets the order of the sums.
    simt::Grid grid = plan.grid((queue.is_batch_invariant ? 1 : work.tiles) * row_groups, Simt::limits(queue));
    grid.groups = work.tiles * row_groups;
    kernel.launch({source, work, Divisor::of(row_groups), args.out}, grid, queue);
  });
}

}  // namespace

Kernel int8_mma_gemm(const MatmulArgs& args, const Queue& queue) {
  return make_kernel<run_int8_mma_gemm>("narrow_matmul", Int8MmaPlan(args, queue).launches.scratch_bytes());
}

}  // namespace ferrule::cuda
