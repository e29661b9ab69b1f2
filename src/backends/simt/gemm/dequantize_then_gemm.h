// A GEMM for many tokens, in two passes: a row chunk of the weight is dequantised to bf16 in the workspace, and then
// multiplied by tiled_gemm.h. That kernel knows nothing of formats, so it is compiled once.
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

/// Dequantises a run of a weight's rows to an `Operand`. The run starts at a matrix's first row, or lies within one
/// matrix.
template <class Simt>
void dequantize_operand(const WeightRows& weight, int64_t first_row, int64_t rows, BFloat16* to, const Queue& queue) {
  WeightRows chunk = weight;
  chunk.bytes.data = weight.bytes.row(first_row);
  chunk.bytes.count = rows;
  if (formats::is_float_type(weight.type)) {
    chunk.bytes.dtype = formats::float_dtype(weight.type);
    chunk.bytes.width = weight.width;
    return MakeOperand<Simt>{chunk.bytes, 0, rows, to}.launch(queue);
  }
  const DequantizeArgs args{Rows::dense(to, DType::kBFloat16, rows, weight.width), chunk, {}};
  formats::visit_format(weight.type, []<class Format>(Format) { return &Dequantize<Simt, Format>::run; })(args, queue);
}

template <class Simt>
class Matmul {
 public:
  using Gemm = void (*)(const TiledGemmArgs& args, const Queue& queue);

  template <Gemm kGemm>
  static Kernel kernel(const char* name, const MatmulArgs& args) {
    const Chunks chunks(args);
    return make_kernel<run<kGemm>>(name, chunks.routes_bytes + (chunks.tokens + chunks.experts * chunks.columns) *
                                                                   chunks.width * sizeof(BFloat16));
  }

 private:
  /// How much of each operand is in the workspace at once: several whole matrices, or a part of one.
  struct Chunks {
    int64_t width;
    int64_t tokens;
    int64_t columns;
    int64_t experts;
    size_t routes_bytes;

    explicit Chunks(const MatmulArgs& args) : width(round_up(args.x.width, 8)) {
      // For each operand, so that the workspace stays under 256 MiB.
      constexpr int64_t kChunkBytes = int64_t{120} << 20;
      const int64_t fitting = max_of<int64_t>(kChunkBytes / (width * int64_t{sizeof(BFloat16)}), 1);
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

  template <Gemm kGemm>
  static void run(const MatmulArgs& args, const Queue& queue) {
    const Chunks chunks(args);
    const int64_t rows = args.out.width;
    const bool has_one_chunk = chunks.columns == rows && chunks.experts == args.experts;
    auto* x = reinterpret_cast<BFloat16*>(queue.scratch + chunks.routes_bytes);
    BFloat16* weight = x + chunks.tokens * chunks.width;
    for (int64_t token = 0; token < args.x.count; token += chunks.tokens) {
      const int64_t tokens = min_of(chunks.tokens, args.x.count - token);
      const Routes routes =
          Routes::of(args, token * args.pairs_per_token, tokens * args.pairs_per_token, kRoutedTile, queue.scratch);
      Route<Simt>::launch(args, routes, queue);
      MakeOperand<Simt>{args.x, token, tokens, x}.launch(queue);
      for (int64_t expert = 0; expert < args.experts; expert += chunks.experts) {
        const int64_t experts = min_of(chunks.experts, args.experts - expert);
        for (int64_t column = 0; column < rows; column += chunks.columns) {
          const int64_t columns = min_of(chunks.columns, rows - column);
          if (token == 0 || !has_one_chunk)
            dequantize_operand<Simt>(args.weight, expert * rows + column, experts * columns, weight, queue);
          const TiledGemmArgs gemm{{x, tokens}, {weight, columns},    chunks.width, args.out, routes.first_pair, column,
                                   routes,      args.pairs_per_token, expert,       experts};
          kGemm(gemm, queue);
        }
      }
    }
  }
};

}  // namespace ferrule::simt
