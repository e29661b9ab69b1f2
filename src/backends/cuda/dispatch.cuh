// The choice among CUDA's tensor-core kernels. A GEMM goes to cuBLASLt, to the tiled bf16 kernel, to int8 MMA or to the
// dequantising GEMM. Latent attention takes wgmma, then mma, then the tile kernel that all GPUs share.
#pragma once

#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/gemm/bf16_mainloop.cuh"
#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/token_tiles.h"

namespace ferrule::cuda {

struct MatrixKernels {
  /// The GEMV reads the matrix again for each token. The GEMMs read it once, but pay for more launches.
  static bool prefers_matvec(const MatmulArgs& args) {
    constexpr int64_t kLaunchesInBytes = 8 << 20;
    const int64_t matrix_bytes = args.out.width * args.weight.bytes.width;
    if (formats::is_float_type(args.weight.type)) return args.out.count <= 8 * args.experts;

    if (args.has_experts)
      return args.out.count <= args.experts || args.out.count * matrix_bytes <= 2 * kLaunchesInBytes;
    return args.out.count == 1 || (args.out.count <= 16 && args.out.count * matrix_bytes <= kLaunchesInBytes);
  }

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    if (suits_cublas(args)) {
      return make_kernel<dequantize_for_cublas>("cublas_matmul",
                                                is_operand(args.weight) ? 0 : chunk_rows(args) * args.x.row_bytes());
    }
    if (formats::is_float_type(args.weight.type) || args.x.width > simt::kMaxIndexedWidth) {
      return simt::Matmul<Simt>::kernel<tensor_core_gemm>("tensor_core_matmul", args);
    }
    return (busy_share(args) <= 16 ? int8_mma_gemm : dequant_gemm)(args, queue);
  }

  static Kernel fused(const FusedMatmulArgs& args, const Queue& queue) { return fused_gemv(args, queue); }

  template <class Args>
  static Kernel flash(const Args& args, const Queue& queue) {
    Kernel kernel = wgmma_flash(args, queue);
    if (kernel.run == nullptr) kernel = mma_flash(args, queue);
    return kernel.run != nullptr ? kernel : tile_flash(args, queue);
  }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) { return delta_rule(args, queue); }

 private:
  static bool is_plain(const Rows& rows) {
    return rows.levels == 1 && rows.in_whole_pieces() && rows.pitches[0] >= rows.row_bytes() &&
           rows.pitches[0] < INT32_MAX && rows.count < INT32_MAX;
  }

  static bool is_operand(const WeightRows& weight) { return weight.type == QuantType::kBF16 && is_plain(weight.bytes); }

  static bool suits_cublas(const MatmulArgs& args) {
    // From this many tokens on, cuBLASLt's faster GEMM makes up for writing the dequantised weight to memory.
    constexpr int64_t kLeastTokens = 640;
    return !args.has_experts && args.x.dtype == DType::kBFloat16 && is_plain(args.x) && is_plain(args.out) &&
           (args.x.count >= kLeastTokens || formats::is_float_type(args.weight.type)) && chunk_rows(args) > 0 &&
           has_cublas();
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
