// First, since it silences a false warning of GCC 12 in <immintrin.h>.
#include "backends/cpu/simd/avx512.h"
// The kernels.

#include "backends/cpu/gemm/amx_bf16_gemm.h"
#include "backends/cpu/gemm/amx_int8_gemm.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/mla/amx_query_block.h"
#include "backends/cpu/mla/mla.h"
#include "formats/all.h"

namespace ferrule::cpu {
namespace {

/// A type of its own, so that no other variant links to what is compiled here.
struct AmxVectors : Avx512 {};

}  // namespace

Kernel choose_amx(int args_kind, const void* args, const Queue& queue) {
  if (args_kind == kArgsKind<MlaDecodeArgs>) {
    using Block = AmxBlockAttention<AmxVectors>;
    const auto& decode = *static_cast<const MlaDecodeArgs*>(args);
    if (Block::suits(decode)) return MlaDecode<AmxVectors, Block>::kernel("amx_flash", decode);
  }
  const MatmulArgs* product = quantized_product(args_kind, args, 12);
  if (product == nullptr) return choose_avx512(args_kind, args, queue);
  // In bf16 the sums stay in their tiles, which for this many tokens makes up for dequantising. Its bits differ.
  const bool prefers_bf16 = !queue.is_batch_invariant && quantized_product(args_kind, args, 128) != nullptr;
  return formats::visit_format(product->weight.type, [&]<class Format>(Format) {
    if (prefers_bf16) return gemm_kernel<AmxBf16Matmul<Format>>("amx_bf16_matmul", *product);
    return gemm_kernel<AmxInt8Matmul<Format>>("amx_int8_matmul", *product);
  });
}

}  // namespace ferrule::cpu
