// The choice among CUDA's tensor-core kernels. docs/architecture.md lists those for a GEMM. Latent attention takes
// wgmma, then mma, then the tile kernel that all GPUs share.
#pragma once

#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/gemm/bf16_mainloop.cuh"
#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/token_tiles.h"
#include "backends/cuda/primitives/wgmma.cuh"

namespace ferrule::cuda {

/// Without `kMayUseWgmma`, the GEMMs are those of other GPUs on Hopper too.
template <bool kMayUseWgmma>
struct MatrixKernels {
  /// The GEMV reads the matrix again for each token. The GEMMs read it once, but pay for more launches.
  static bool prefers_matvec(const MatmulArgs& args, const Queue& queue) {
    if (queue.is_batch_invariant) return false;
    constexpr int64_t kLaunchesInBytes = 8 << 20;
    const int64_t matrix_bytes = args.out.width * args.weight.bytes.width;
    if (formats::is_float_type(args.weight.type)) {
      // For other experts, the GEMM first copies them all.
      const bool streams_experts = args.has_experts && args.x.dtype != DType::kFloat32 &&
                                   formats::float_dtype(args.weight.type) == args.x.dtype && has_wgmma(queue);
      return args.out.count <= (streams_experts ? 2 : 8) * args.experts;
    }
    if (args.has_experts)
      return args.out.count <= args.experts || args.out.count * matrix_bytes <= 2 * kLaunchesInBytes;
    return args.out.count == 1 || (args.out.count <= 16 && args.out.count * matrix_bytes <= kLaunchesInBytes);
  }

  /// Empty if no matrix unit takes the operands as they must stay.
  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    const bool is_float = formats::is_float_type(args.weight.type);
    const bool can_index = args.x.width <= simt::kMaxIndexedWidth;
    if (!args.may_round && (args.x.dtype == DType::kFloat32 || formats::float_dtype(args.weight.type) != args.x.dtype))
      return {};
    if (has_wgmma(queue) && !queue.is_batch_invariant) {
      if (const Kernel kernel = rotated_gemm(args, queue); kernel.run != nullptr) return kernel;
    }
    if (suits_cublas(args, queue)) {
      return make_kernel<dequantize_for_cublas>("cublas_matmul",
                                                is_operand(args.weight) ? 0 : chunk_rows(args) * args.x.row_bytes());
    }
    if (has_wgmma(queue) && can_index && !prefers_int8(args, queue)) {
      if (const Kernel kernel = wgmma_gemm(args, queue); kernel.run != nullptr) return kernel;
    }
    if (!args.may_round && args.x.dtype != DType::kBFloat16) return {};
    if (is_float || !can_index) return simt::Matmul<Simt>::kernel<tensor_core_gemm>("tensor_core_matmul", args);
    return (busy_share(args) <= 16 || queue.is_batch_invariant ? int8_mma_gemm : dequant_gemm)(args, queue);
  }

  static Kernel fused(const FusedMatmulArgs& args, const Queue& queue) { return fused_gemv(args, queue); }

  template <class Args>
  static Kernel flash(const Args& args, const Queue& queue) {
    Kernel kernel;
    if constexpr (!std::is_same_v<Args, PagedAttentionArgs>) kernel = wgmma_flash(args, queue);
    if (kernel.run == nullptr) kernel = mma_flash(args, queue);
    return kernel.run != nullptr ? kernel : tile_flash(args, queue);
  }

  static Kernel index_tiles(const IndexerArgs& args, const Queue& /*queue*/) { return mma_index(args); }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) { return delta_rule(args, queue); }

 private:
  static bool has_wgmma(const Queue& queue) { return kMayUseWgmma && has_wgmma_code(queue); }

  /// Whether int8 MMA beats `wgmma`. Its cost grows with the number of scales, and with every 8 tokens.
  static bool prefers_int8(const MatmulArgs& args, const Queue& queue) {
    if (queue.is_batch_invariant || formats::is_float_type(args.weight.type)) return false;
    if (args.has_experts) return busy_share(args) <= 16;
    return args.out.count <= 8 &&
           formats::visit_format(args.weight.type, []<class Format>(Format) { return Format::kGroupSize == 32; });
  }

  static bool is_plain(const Rows& rows) {
    return rows.levels == 1 && rows.in_whole_pieces() && rows.pitches[0] >= rows.row_bytes() &&
           rows.pitches[0] < INT32_MAX && rows.count < INT32_MAX;
  }

  static bool is_operand(const WeightRows& weight) { return weight.type == QuantType::kBF16 && is_plain(weight.bytes); }

  static bool suits_cublas(const MatmulArgs& args, const Queue& queue) {
    // From this many tokens on, cuBLASLt's faster GEMM makes up for writing the dequantised weight to memory.
    const int64_t least_tokens = has_wgmma(queue) ? 2048 : 640;
    return !queue.is_batch_invariant && !args.has_experts && args.x.dtype == DType::kBFloat16 && is_plain(args.x) &&
           is_plain(args.out) && (args.x.count >= least_tokens || formats::is_float_type(args.weight.type)) &&
           chunk_rows(args) > 0 && has_cublas();
  }

  static int64_t chunk_rows(const MatmulArgs& args) {
    constexpr int64_t kChunkBytes = 240 << 20;
    constexpr int kTileRows = 256;
    const int64_t fitting = kChunkBytes / args.x.row_bytes() / kTileRows * kTileRows;
    if (fitting == 0 || fitting >= args.out.width) return min_of(fitting, args.out.width);
    return round_up(ceil_div(args.out.width, ceil_div(args.out.width, fitting)), kTileRows);
  }

  static void dequantize_for_cublas(const MatmulArgs& args, const Queue& queue) {
    if (is_operand(args.weight)) {
      Rows weight = args.weight.bytes;
      weight.width = args.x.width;
      return cublas_gemm(args.out, args.x, weight, queue);
    }
    for (int64_t first = 0; first < args.out.width; first += chunk_rows(args)) {
      Rows out = args.out;
      out.data += first * sizeof(BFloat16);
      out.width = min_of(chunk_rows(args), args.out.width - first);
      simt::dequantize_operand<Simt>(args.weight, first, out.width, reinterpret_cast<BFloat16*>(queue.scratch), queue);
      cublas_gemm(out, args.x, Rows::dense(queue.scratch, DType::kBFloat16, out.width, args.x.width), queue);
    }
  }
};

}  // namespace ferrule::cuda
