// First, since it silences a false warning of GCC 12 in <immintrin.h>.
#include "backends/cpu/simd/avx512.h"
// The kernels.
#include "backends/cpu/gemm/bf16_gemm.h"
#include "backends/cpu/gemm/float_gemm.h"
#include "backends/cpu/instruction_sets.h"

namespace ferrule::cpu {
namespace {

/// A pair of values takes a float's place in float_gemm.h, which can pick any tokens for an expert.
struct PairMatmul {
  using Floats = FloatMatmul<Avx512Bf16, float>;

  static size_t prepared_bytes(int64_t tokens, int64_t width) { return Floats::prepared_bytes(tokens, width / 2); }

  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType /*dtype*/) {
    Floats::prepare({prepared.data, prepared.tokens, prepared.width / 2}, token, values, DType::kFloat32);
  }

  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    Batch pairs = batch;
    pairs.weight.width /= 2;
    pairs.prepared.width /= 2;
    Floats::multiply(pairs, begin, end);
  }
};

using Wide = Bf16Matmul<2>;
// A batch is whole blocks of tokens.
constexpr GemmSteps kWideSteps{Wide::prepared_bytes, Wide::prepare, Wide::multiply, 288, Wide::prepare_group};

}  // namespace

const GemmSteps* avx512_bf16_steps(const MatmulArgs& args, bool is_batch_invariant) {
  if (args.x.width % 2 != 0) return nullptr;
  if (args.has_experts) return &kStepsOf<PairMatmul>;
  const bool is_large = !is_batch_invariant && args.x.count >= 128 && args.out.width >= 512;
  return is_large || args.x.width % 8 != 0 ? &kWideSteps : &kStepsOf<Bf16Matmul<8>>;
}

}  // namespace ferrule::cpu
