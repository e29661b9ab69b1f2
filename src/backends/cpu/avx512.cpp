// First, since it silences a false warning of GCC 12 in <immintrin.h>.
#include "backends/cpu/simd/avx512.h"
// The kernels.
#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/instruction_sets.h"

namespace ferrule::cpu {
namespace {

/// On AMD's cores `vdpbf16ps` does twice the work of a multiply-add in the same time. On Intel's it does no more.
const GemmSteps* bf16_steps(const MatmulArgs& args, const Queue& queue) {
  const bool suits = args.weight.type == QuantType::kBF16 && args.x.dtype == DType::kBFloat16;
  return suits && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")
             ? avx512_bf16_steps(args, queue.is_batch_invariant)
             : nullptr;
}

}  // namespace

Kernel choose_avx512(int args_kind, const void* args, const Queue& queue) {
  using Gemms = GemmKernels<Avx512Vnni, choose_avx512bw, bf16_steps>;
  if (args_kind == kArgsKind<MatmulArgs>) return Gemms::choose(*static_cast<const MatmulArgs*>(args), queue);
  if (args_kind == kArgsKind<FusedMatmulArgs>) return Gemms::choose(*static_cast<const FusedMatmulArgs*>(args), queue);
  return choose_avx512bw(args_kind, args, queue);
}

}  // namespace ferrule::cpu
