// The dequantising GEMM's mainloop on every GPU but Hopper: `mma`, with the tokens read from global memory through L1.
#pragma once

#include "backends/cuda/gemm/dequant_fragments.cuh"
#include "backends/cuda/primitives/mma.cuh"

namespace ferrule::cuda {

template <int kTokens>
class Mainloop {
 public:
  static constexpr int kStageBytes = kTokens / 8 * kOctetBytes;

  FERRULE_INLINE Mainloop(const DequantGemmArgs& /*args*/, DequantGemmHeader<kTokens>& /*header*/,
                          const uint8_t* tokens, int count, int /*steps*/)
      : tokens_(tokens + 4 * Simt::lane()), count_(count) {}

  FERRULE_INLINE void start() const {}

  FERRULE_INLINE void multiply(Array<float, kTokens / 2>& sums, const Fragments& fragments, int step) const {
    FERRULE_UNROLL
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      if (8 * octet >= count_) break;
      const auto* words =
          reinterpret_cast<const uint32_t*>(tokens_ + int64_t{step} * kStageBytes + octet * kOctetBytes);
      float* four = &sums[4 * octet];
      FERRULE_UNROLL
      for (int i = 0; i < formats::kSliceWords; ++i)
        mma<BFloat16>(four, fragments[i], words[2 * i * kMatrixBytes / 4], words[(2 * i + 1) * kMatrixBytes / 4]);
    }
  }

 private:
  const uint8_t* tokens_;
  int count_;
};

}  // namespace ferrule::cuda
