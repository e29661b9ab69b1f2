#include "backends/cpu/simd/portable.h"

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/kernels.h"

namespace ferrule::cpu {

Kernel choose_portable(int args_kind, const void* args, const Queue& queue) {
  return choose_kernel<Kernels<Portable>>(args_kind, args, queue);
}

}  // namespace ferrule::cpu
