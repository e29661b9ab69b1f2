#pragma once

#include "backends/simt/primitives/floats.h"
#include "formats/scale_search.h"

namespace ferrule::simt {

/// A thread for each quantised block. Weights are quantised once, at load, so this is kept simple.
template <class Simt, class Format>
struct Quantize {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kWantsRegisters = true;
  QuantizeArgs args;

  /// Reads through the cache: a copy of a block's 256 values would not fit in registers.
  struct Values {
    const uint8_t* row;
    DType dtype;
    int64_t first;

    FERRULE_INLINE float operator[](int index) const { return load_float(row, dtype, first + index); }
  };

  static void run(const QuantizeArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.values.count, args.values.width, Format::kBlockSize), Quantize{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<Format::kBlockSize>(simt, args.values.width);
    if (run.row >= args.values.count) return;
    Format::quantize_block(Values{args.values.row(run.row), args.values.dtype, run.first},
                           formats::importance_from(args.importance, run.first),
                           args.out.row(run.row) + run.first / Format::kBlockSize * Format::kBlockBytes);
  }
};

}  // namespace ferrule::simt
