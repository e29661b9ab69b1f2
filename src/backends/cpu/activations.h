// Activations rounded to int8, in the order in which the matmul kernels read them.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "formats/format.h"
#include "kernel/int8_activations.h"

namespace ferrule::cpu {

using formats::kSliceSize;
using formats::kSliceWords;

/// The kernels walk a row in chunks of this many slices. A decoded chunk of a panel takes a third of a 32 KiB L1.
inline constexpr int kChunkSlices = 16;

/// All that the integer arithmetic needs to know of a format. Formats with the same coding share their tile kernel.
template <int kRunLength, bool kSignedCodes, bool kWithOffset>
struct Coding {
  static constexpr int kRun = kRunLength;
  static constexpr int kRuns = kSliceSize / kRun;
  static constexpr int kRunWords = kRun / 4;
  static constexpr bool kSigned = kSignedCodes;
  static constexpr bool kHasOffset = kWithOffset;
};

template <class Simd, class Format>
using CodingOf = Coding<Simd::Dot::template run_length<Format>(), Format::kSignedCodes, Format::kHasOffset>;

template <class Coding>
struct TokenSlice {
  uint32_t codes[kSliceWords];
  uint32_t seeds[Coding::kRuns];
  float code_sums[Coding::kRuns];  // What a weight's offset multiplies.
  float scale;
};

/// Slices by chunk, then by token.
template <class Coding>
struct Activations {
  TokenSlice<Coding>* slices;
  int64_t tokens;

  static size_t bytes(int64_t tokens, int64_t width) {
    return tokens * round_up(width / kSliceSize, kChunkSlices) * sizeof(TokenSlice<Coding>);
  }

  FERRULE_INLINE TokenSlice<Coding>* chunk(int64_t index, int64_t token) const {
    return slices + (index * tokens + token) * kChunkSlices;
  }
};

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
    slice.seeds[run] = Simd::Dot::template seed<Coding::kSigned>(halves, code_bias);
    slice.code_sums[run] = static_cast<float>(static_cast<int32_t>(halves[0] + halves[1]));
  }
}

/// Rounds `count` rows of x, from `first_token`, into the queue's scratch.
template <class Simd, class Coding>
Activations<Coding> round_activations(const Rows& x, int64_t first_token, int64_t count, int code_bias,
                                      const Queue& queue) {
  const Activations<Coding> activations{reinterpret_cast<TokenSlice<Coding>*>(queue.scratch), count};
  parallel_for(queue, count, 4 * x.width, [&](int64_t begin, int64_t end) {
    on_float_type(x.dtype, [&]<class T>(T) {
      for (int64_t token = begin; token < end; ++token) {
        const T* values = x.row<T>(first_token + token);
        for (int64_t slice = 0; slice < x.width / kSliceSize; ++slice) {
          round_slice<Simd>(activations.chunk(slice / kChunkSlices, token)[slice % kChunkSlices],
                            values + slice * kSliceSize, code_bias);
        }
      }
    });
  });
  return activations;
}

}  // namespace ferrule::cpu
