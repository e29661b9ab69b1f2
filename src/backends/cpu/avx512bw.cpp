#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/avx512.h"

namespace ferrule::cpu {

Kernel choose_avx512bw(int args_kind, const void* args, const Queue& queue) {
  return choose_kernel<Kernels<Avx512>>(args_kind, args, queue);
}

}  // namespace ferrule::cpu
