// The GEMM for many tokens and coarse weights on Hopper, whose int8 tensor cores are twice as fast as those for bf16.
// Chunks of both operands are rotated and rounded to int8 in the workspace, and then multiplied.

#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/gemm/wgmma_int8.cuh"
#include "formats/all.h"
#include "kernel/define.h"

namespace ferrule::cuda {
namespace {

using Rotate = void (*)(const Rows& rows, int64_t first_row, const RotatedRows& to, const Queue& queue);

/// Null for codes of more than 4 bits, beside whose own error that of int8 would show.
Rotate weight_rotation(QuantType type) {
  return formats::visit_format(type, []<class Format>(Format) -> Rotate {
    if constexpr (8 * Format::kBlockBytes <= 5 * Format::kBlockSize) {
      return RotateRows<WeightRowsOf<Format>>::launch;
    } else {
      return nullptr;
    }
  });
}

/// The part of the workspace for one operand.
struct Chunk {
  int64_t width;
  int64_t rows;

  Chunk(int64_t count, int64_t values) : width(round_up(values, kRotatedValues)) {
    constexpr int64_t kChunkBytes = 120 << 20;  // So that the workspace stays under 256 MiB.
    constexpr int64_t kMostRows = 1 << 18;      // So that tiles can be counted in 32 bits.
    const int64_t fitting = min_of(kChunkBytes / width / WgmmaInt8::kRows * WgmmaInt8::kRows, kMostRows);
    rows = round_up(ceil_div(count, ceil_div(count, fitting)), WgmmaInt8::kRows);
  }

  size_t bytes() const { return rows * (width + sizeof(float)); }
  RotatedRows in(uint8_t* scratch, int64_t rows_left) const {
    return {Rows::dense(scratch, DType::kUInt8, min_of(rows, rows_left), width),
            reinterpret_cast<float*>(scratch + rows * width)};
  }
};

void run_rotated_gemm(const MatmulArgs& args, const Queue& queue) {
  const Chunk tokens(args.x.count, args.x.width);
  const Chunk rows(args.out.width, args.x.width);
  for (int64_t row = 0; row < args.out.width; row += rows.rows) {
    const RotatedRows weight = rows.in(queue.scratch, args.out.width - row);
    weight_rotation(args.weight.type)(args.weight.bytes, row, weight, queue);
    Rows out = args.out;
    out.data += row * size_of(out.dtype);
    out.width = weight.codes.count;
    for (int64_t token = 0; token < args.x.count; token += tokens.rows) {
      const RotatedRows x = tokens.in(queue.scratch + rows.bytes(), args.x.count - token);
      if (row == 0 || tokens.rows < args.x.count) RotateRows<TokenRows>::launch(args.x, token, x, queue);
      WgmmaInt8::launch(out, token, x, weight, queue);
    }
  }
}

}  // namespace

Kernel rotated_gemm(const MatmulArgs& args, const Queue& queue) {
  // Below these, rotating the weight costs more than int8 saves, or the large tiles leave SMs idle.
  constexpr int64_t kLeastTokens = 768;
  const int64_t blocks = WgmmaInt8::kCluster * WgmmaInt8::tiles_of(args.x.count, args.out.width);
  if (args.x.count < kLeastTokens || blocks < Simt::limits(queue).cores * 9 / 10) return {};
  if (args.has_experts || args.x.width > kMaxRotatedWidth || weight_rotation(args.weight.type) == nullptr) return {};
  return make_kernel<run_rotated_gemm>(
      "rotated_matmul", Chunk(args.x.count, args.x.width).bytes() + Chunk(args.out.width, args.x.width).bytes());
}

}  // namespace ferrule::cuda
