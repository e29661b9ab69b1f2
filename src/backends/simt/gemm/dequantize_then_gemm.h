// Many tokens: bands of the weight are decoded to bf16 in the workspace, and multiplied on matrix units.
// The product knows nothing of formats, so it is built once.
#pragma once

#include "backends/simt/gemm/tiled_gemm.h"
#include "backends/simt/quant/dequantize.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// Rounds float rows to an `Operand`.
template <class Simt>
struct MakeOperand {
  static constexpr int kMaxThreads = kUsualThreads;
  Rows from;
  int64_t first_row;
  int64_t rows;
  BFloat16* to;

  void launch(const Queue& queue) const { Simt::launch(queue, thread_per_run(rows, from.width, kPack), *this); }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, from.width);
    if (run.row >= rows) return;
    const auto values = load_floats<kPack>(simt, from.row(first_row + run.row), from.dtype, run.first, run.count);
    as_operand(values).store(simt, to + run.row * round_up(from.width, kPack) + run.first);
  }
};

/// Decodes a run of a weight's rows to an `Operand`. It starts at a matrix's first row, or lies within one matrix.
template <class Simt>
void dequantize_operand(const WeightRows& weight, int64_t first_row, int64_t rows, BFloat16* to, const Queue& queue) {
  WeightRows band = weight;
  band.bytes.data = weight.bytes.row(first_row);
  band.bytes.count = rows;
  if (formats::is_float_type(weight.type)) {
    band.bytes.dtype = formats::float_dtype(weight.type);
    band.bytes.width = weight.width;
    return MakeOperand<Simt>{band.bytes, 0, rows, to}.launch(queue);
  }
  const DequantizeArgs args{Rows::dense(to, DType::kBFloat16, rows, weight.width), band, {}};
  formats::visit_format(weight.type, []<class Format>(Format) { return &Dequantize<Simt, Format>::run; })(args, queue);
}

template <class Simt>
class Matmul {
 public:
  using Product = void (*)(const TiledGemmArgs& args, const Queue& queue);

  template <Product kProduct>
  static Kernel kernel(const char* name, const MatmulArgs& args) {
    const Bands bands(args);
    return make_kernel<run<kProduct>>(
        name, bands.routes_bytes + (bands.tokens + bands.experts * bands.columns) * bands.width * sizeof(BFloat16));
  }

 private:
  /// How much of each operand is in the workspace at once: several whole matrices, or a part of one.
  struct Bands {
    int64_t width;
    int64_t tokens;
    int64_t columns;
    int64_t experts;
    size_t routes_bytes;

    explicit Bands(const MatmulArgs& args) : width(round_up(args.x.width, 8)) {
      // For each operand, so that the workspace stays under 256 MiB.
      constexpr int64_t kBandBytes = int64_t{120} << 20;
      const int64_t fitting = max_of<int64_t>(kBandBytes / (width * int64_t{sizeof(BFloat16)}), 1);
      tokens = even_part(args.x.count, min_of(fitting, max_of<int64_t>(Routes::kMaxPairs / args.pairs_per_token, 1)));
      columns = even_part(args.out.width, fitting);
      experts = max_of<int64_t>(min_of(fitting / args.out.width, args.experts), 1);
      routes_bytes = Routes::of(args, 0, tokens * args.pairs_per_token, kRoutedTile, nullptr).bytes(args);
    }

    static int64_t even_part(int64_t rows, int64_t fitting) {
      constexpr int kTileRows = 128;
      if (rows <= fitting) return rows;
      if (fitting < kTileRows) return fitting;
      return round_up(ceil_div(rows, ceil_div(rows, fitting / kTileRows * kTileRows)), kTileRows);
    }
  };

  template <Product kProduct>
  static void run(const MatmulArgs& args, const Queue& queue) {
    const Bands bands(args);
    const int64_t rows = args.out.width;
    const bool has_one_band = bands.columns == rows && bands.experts == args.experts;
    auto* x = reinterpret_cast<BFloat16*>(queue.scratch + bands.routes_bytes);
    BFloat16* weight = x + bands.tokens * bands.width;
    for (int64_t token = 0; token < args.x.count; token += bands.tokens) {
      const int64_t tokens = min_of(bands.tokens, args.x.count - token);
      const Routes routes =
          Routes::of(args, token * args.pairs_per_token, tokens * args.pairs_per_token, kRoutedTile, queue.scratch);
      Route<Simt>::launch(args, routes, queue);
      MakeOperand<Simt>{args.x, token, tokens, x}.launch(queue);
      for (int64_t expert = 0; expert < args.experts; expert += bands.experts) {
        const int64_t experts = min_of(bands.experts, args.experts - expert);
        for (int64_t column = 0; column < rows; column += bands.columns) {
          const int64_t columns = min_of(bands.columns, rows - column);
          if (token == 0 || !has_one_band)
            dequantize_operand<Simt>(args.weight, expert * rows + column, experts * columns, weight, queue);
          const TiledGemmArgs product{
              {x, tokens}, {weight, columns},    bands.width, args.out, routes.first_pair, column,
              routes,      args.pairs_per_token, expert,      experts};
          kProduct(product, queue);
        }
      }
    }
  }
};

}  // namespace ferrule::simt
