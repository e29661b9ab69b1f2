// First, since it silences a false warning of GCC 12 in <immintrin.h>.
#include "backends/cpu/simd/avx512.h"
// The kernels.
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/instruction_sets.h"

namespace ferrule::cpu {

Kernel choose_avx512(int args_kind, const void* args, const Queue& queue) {
  using Gemms = GemmKernels<Avx512Vnni, choose_avx512bw>;
  if (args_kind == kArgsKind<MatmulArgs>) return Gemms::choose(*static_cast<const MatmulArgs*>(args), queue);
  if (args_kind == kArgsKind<FusedMatmulArgs>) return Gemms::choose(*static_cast<const FusedMatmulArgs*>(args), queue);
  return choose_avx512bw(args_kind, args, queue);
}

}  // namespace ferrule::cpu
