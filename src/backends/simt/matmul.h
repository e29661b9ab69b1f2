// Many tokens: bands of the weight are decoded to bf16 in the workspace, and multiplied on matrix units.
// The product knows nothing of formats, so it is built once.
#pragma once

#include "backends/simt/dequantize.h"
#include "backends/simt/tile_product.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// Rounds float rows to an `Operand`.
template <class Simt>
struct MakeOperand {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr int kRun = 8;
  Rows from;
  int64_t first_row;
  int64_t rows;
  BFloat16* to;

  void launch(const Queue& queue) const { Simt::launch(queue, thread_per_run(rows, from.width, kRun), *this); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    constexpr uint32_t kLargestBFloat16 = 0x7f7f0000;
    const RowRun run = row_run<kRun>(simt, from.width);
    if (run.row >= rows) return;
    auto values = load_floats<kRun>(simt, from.row(first_row + run.row), from.dtype, run.first, run.count);
    FERRULE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      // The top of fp32's range would round to infinity, so it is cut off instead.
      const uint32_t bits = magnitude_bits(values[i]);
      if (bits > kLargestBFloat16 && bits < 0x7f800000U)
        values[i] = bit_cast<float>(bit_cast<uint32_t>(values[i]) & 0xffff0000U);
    }
    Stored<BFloat16, kRun>::round(values).store(simt, to + run.row * round_up(from.width, kRun) + run.first);
  }
};

template <class Simt>
class Matmul {
 public:
  using Product = void (*)(const TileProductArgs& args, const Queue& queue);

  template <Product kProduct>
  static Kernel kernel(const char* name, const MatmulArgs& args) {
    const int64_t rows = band_rows(args.x.count, args) + band_rows(args.out.width, args);
    return make_kernel<run<kProduct>>(name, rows * padded_width(args) * sizeof(BFloat16));
  }

 private:
  // For each operand, so that the workspace stays under 256 MiB.
  static constexpr int64_t kBandBytes = int64_t{120} << 20;

  static int64_t padded_width(const MatmulArgs& args) { return round_up(args.x.width, 8); }

  static int64_t band_rows(int64_t rows, const MatmulArgs& args) {
    constexpr int kTileRows = 128;
    const int64_t fitting = max_of<int64_t>(kBandBytes / (padded_width(args) * int64_t{sizeof(BFloat16)}), 1);
    if (rows <= fitting) return rows;
    if (fitting < kTileRows) return fitting;
    return round_up(ceil_div(rows, ceil_div(rows, fitting / kTileRows * kTileRows)), kTileRows);
  }

  static void decode(const WeightRows& weight, int64_t first_row, int64_t rows, BFloat16* to, const Queue& queue) {
    WeightRows band = weight;
    band.bytes.data = weight.bytes.row(first_row);
    band.bytes.count = rows;
    if (formats::is_float_type(weight.type)) {
      band.bytes.dtype = formats::float_dtype(weight.type);
      band.bytes.width = weight.width;
      return MakeOperand<Simt>{band.bytes, 0, rows, to}.launch(queue);
    }
    const DequantizeArgs args{Rows::dense(to, DType::kBFloat16, rows, weight.width), band, {}};
    formats::visit_format(weight.type, []<class Format>(Format) { return &Dequantize<Simt, Format>::run; })(args,
                                                                                                            queue);
  }

  template <Product kProduct>
  static void run(const MatmulArgs& args, const Queue& queue) {
    const int64_t band_tokens = band_rows(args.x.count, args);
    const int64_t band_columns = band_rows(args.out.width, args);
    auto* x = reinterpret_cast<BFloat16*>(queue.scratch);
    BFloat16* weight = x + band_tokens * padded_width(args);
    for (int64_t token = 0; token < args.x.count; token += band_tokens) {
      const int64_t tokens = min_of(band_tokens, args.x.count - token);
      MakeOperand<Simt>{args.x, token, tokens, x}.launch(queue);
      for (int64_t column = 0; column < args.out.width; column += band_columns) {
        const int64_t columns = min_of(band_columns, args.out.width - column);
        if (token == 0 || columns < args.out.width) decode(args.weight, column, columns, weight, queue);
        kProduct({{x, tokens}, {weight, columns}, padded_width(args), args.out, token, column}, queue);
      }
    }
  }
};

}  // namespace ferrule::simt
