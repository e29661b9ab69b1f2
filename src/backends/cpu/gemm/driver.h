// The driver that every CPU GEMM and GEMV shares. It prepares the tokens once, sorts them by expert, and shares out
// batches of tokens by panels of weight rows among the threads.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "kernel/define.h"

namespace ferrule::cpu {

/// The rows of a weight that are multiplied together.
inline constexpr int kPanelRows = 16;

/// How far a prefetch must run ahead of a stream of weights to cover the latency of memory.
inline constexpr int kStreamAheadBytes = 5120;

/// The tokens of one pass, in the form that the kernel wants.
struct Prepared {
  uint8_t* data;
  int64_t tokens;
  int64_t width;
};

struct Pairing {
  int64_t token;  // Among the prepared ones.
  int64_t out_row;
};

/// Tokens that share a matrix.
struct Batch {
  WeightRows weight;
  const Rows& out;
  Prepared prepared;
  const Pairing* pairs;
  int64_t count;
  bool is_batch_invariant;
};

/// One chunk of K for this many tokens takes about 200 KiB, and stays in L2 while several panels use it.
inline constexpr int64_t kMaxBatch = 256;
inline constexpr int64_t kRowChunkPanels = 8;
inline constexpr int64_t kPreparedGroup = 16;
inline constexpr size_t kL2Bytes = 256 << 10;

struct GemmSteps {
  size_t (*prepared_bytes)(int64_t tokens, int64_t width);
  void (*prepare)(const Prepared& prepared, int64_t token, const void* values, DType dtype);
  void (*multiply)(const Batch& batch, int64_t first_panel, int64_t end_panel);
  int64_t batch_tokens = kMaxBatch;
  /// If set, it prepares `kPreparedGroup` tokens faster than `prepare` does one by one.
  void (*prepare_group)(const Prepared& prepared, int64_t first_token, const uint8_t* const* rows) = nullptr;
};

size_t gemm_scratch_bytes(const GemmSteps& gemm, const MatmulArgs& args);
void run_gemm(const GemmSteps& gemm, const MatmulArgs& args, const Queue& queue);

/// The arguments, if they are of a GEMM with a block-quantised weight and that many tokens for each matrix. With fewer,
/// most of a matrix unit's tile would be empty.
const MatmulArgs* quantized_product(int args_kind, const void* args, int64_t least_tokens);

/// For a class that has the members of `GemmSteps` as static functions.
template <class Steps>
inline constexpr GemmSteps kStepsOf{Steps::prepared_bytes, Steps::prepare, Steps::multiply};
template <class Steps>
  requires(Steps::kBatchTokens > 0)
inline constexpr GemmSteps kStepsOf<Steps>{Steps::prepared_bytes, Steps::prepare, Steps::multiply, Steps::kBatchTokens};

template <class Steps>
void run_steps(const MatmulArgs& args, const Queue& queue) {
  run_gemm(kStepsOf<Steps>, args, queue);
}
template <class Steps>
Kernel gemm_kernel(const char* name, const MatmulArgs& args) {
  return make_kernel<run_steps<Steps>>(name, gemm_scratch_bytes(kStepsOf<Steps>, args));
}

/// Stores one pair's results for the panel that starts at `first_row`.
template <class Simd>
void store_panel(const Rows& out, int64_t out_row, int64_t first_row, const void* totals) {
  on_float_type(out.dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
    convert<Simd>(out.row<T>(out_row) + first_row, static_cast<const float*>(totals),
                  min_of<int64_t>(kPanelRows, out.width - first_row));
  });
}

}  // namespace ferrule::cpu
