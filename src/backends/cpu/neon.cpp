#include "backends/cpu/simd/neon.h"

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/kernels.h"

namespace ferrule::cpu {

Kernel choose_neon(int args_kind, const void* args, const Queue& queue) {
  return choose_kernel<Kernels<Neon>>(args_kind, args, queue);
}

}  // namespace ferrule::cpu
