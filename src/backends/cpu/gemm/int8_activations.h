// Quantises activations to int8, in the order in which the int8 GEMM and GEMV read them.
#pragma once

#include "backends/cpu/gemm/driver.h"
#include "backends/cpu/simd/dot.h"
#include "formats/format.h"
#include "kernel/int8_activations.h"

namespace ferrule::cpu {

using formats::kSliceSize;
using formats::kSliceWords;

/// The kernels walk K in chunks of this many slices. An unpacked chunk of a panel takes a third of a 32 KiB L1.
inline constexpr int kChunkSlices = 16;

/// All that the integer arithmetic needs to know of a format. Formats with the same coding share their tile kernel.
template <int kRunLength, CodeRange kCodeRange, bool kWithOffset>
struct Coding {
  static constexpr int kRun = kRunLength;
  static constexpr int kRuns = kSliceSize / kRun;
  static constexpr int kRunWords = kRun / 4;
  static constexpr CodeRange kRange = kCodeRange;
  static constexpr bool kHasOffset = kWithOffset;
};

template <class Simd, class Format>
using CodingOf =
    Coding<Simd::Dot::template run_length<Format>(), Simd::Dot::template range<Format>(), Format::kHasOffset>;

template <class Coding>
struct TokenSlice {
  uint32_t codes[kSliceWords];
  uint32_t seeds[Coding::kRuns];
  float code_sums[Coding::kRuns];  // What a weight's offset multiplies.
  float scale;
};

/// Prepared slices are stored by chunk of K, and then by token.
template <class Coding>
FERRULE_INLINE TokenSlice<Coding>* slice_of(const Prepared& prepared, int64_t token, uint64_t slice) {
  return reinterpret_cast<TokenSlice<Coding>*>(prepared.data) +
         (slice / kChunkSlices * prepared.tokens + token) * kChunkSlices + slice % kChunkSlices;
}

template <class Simd, class Coding, class T>
FERRULE_INLINE void round_slice(TokenSlice<Coding>& slice, const T* values, int code_bias) {
  using Ints = typename Simd::Ints;
  constexpr int kVectors = kSliceSize / Simd::kLanes;
  const auto larger = [](Ints a, Ints b) FERRULE_INLINE_LAMBDA { return a > b ? a : b; };

  typename Simd::Floats vectors[kVectors];
  Ints largest{};
  FERRULE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    vectors[i] = Simd::load(values + i * Simd::kLanes);
    largest = larger(largest, bit_cast<Ints>(vectors[i]) & 0x7fffffff);
  }
  const Int8Scale scale = int8_scale(Simd::reduce(largest, larger));
  slice.scale = scale.scale;

  FERRULE_UNROLL
  for (int run = 0; run < Coding::kRuns; ++run) {
    typename Simd::Words sums{};  // Unsigned, since the codes of a NaN are arbitrary and may wrap.
    FERRULE_UNROLL
    for (int i = run * kVectors / Coding::kRuns; i < (run + 1) * kVectors / Coding::kRuns; ++i) {
      auto* codes = reinterpret_cast<int8_t*>(slice.codes) + i * Simd::kLanes;
      sums += bit_cast<typename Simd::Words>(Simd::store_rounded(codes, vectors[i] * scale.inverse));
    }
    Array<uint32_t, 2> halves{};
    FERRULE_UNROLL
    for (int lane = 0; lane < Simd::kLanes; ++lane) halves[lane / 2 % 2] += sums[lane];
    slice.seeds[run] = Simd::Dot::template seed<Coding::kRange>(halves, code_bias);
    slice.code_sums[run] = static_cast<float>(static_cast<int32_t>(halves[0] + halves[1]));
  }
}

template <class Simd, class Coding>
__attribute__((noinline)) void round_token(const Prepared& prepared, int64_t token, const void* values, DType dtype,
                                           int code_bias) {
  on_float_type(dtype, [&]<class T>(T) {
    for (int64_t slice = 0; slice < prepared.width / kSliceSize; ++slice) {
      round_slice<Simd>(*slice_of<Coding>(prepared, token, slice), static_cast<const T*>(values) + slice * kSliceSize,
                        code_bias);
    }
  });
}

}  // namespace ferrule::cpu
