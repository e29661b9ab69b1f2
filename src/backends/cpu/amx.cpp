// First, since it silences a false warning of GCC 12 in <immintrin.h>.
#include "backends/cpu/simd/avx512.h"
// The kernels.
#include "backends/cpu/gemm/amx_gemm.h"
#include "backends/cpu/instruction_sets.h"
#include "formats/all.h"

namespace ferrule::cpu {

Kernel choose_amx(int args_kind, const void* args, const Queue& queue) {
  // Below this many tokens for a matrix, dequantising it to bf16 costs more than the AMX tiles save.
  constexpr int64_t kLeastBatch = 128;
  const auto* product = args_kind == kArgsKind<MatmulArgs> ? static_cast<const MatmulArgs*>(args) : nullptr;
  if (product == nullptr || formats::is_float_type(product->weight.type) ||
      product->out.count < kLeastBatch * product->experts) {
    return choose_avx512(args_kind, args, queue);
  }
  return formats::visit_format(product->weight.type, [&]<class Format>(Format) {
    return gemm_kernel<AmxMatmul<Format>>("amx_matmul", *product);
  });
}

}  // namespace ferrule::cpu
