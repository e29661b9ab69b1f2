#include "backends/cpu/gemm/i8mm_gemm.h"
#include "backends/cpu/instruction_sets.h"
#include "formats/all.h"

namespace ferrule::cpu {

Kernel choose_i8mm(int args_kind, const void* args, const Queue& queue) {
  const MatmulArgs* product = quantized_product(args_kind, args, 3);
  if (product == nullptr) return choose_neon(args_kind, args, queue);
  return formats::visit_format(product->weight.type, [&]<class Format>(Format) {
    return gemm_kernel<I8mmMatmul<Format>>("i8mm_matmul", *product);
  });
}

}  // namespace ferrule::cpu
