// A `Dot` sums a run of 16 or 32 codes of each lane's weight row against one token's codes, 4 at a step:
//
//     sum = start(seed);  sum = add(sum, weight codes, token codes) ...;  finish(sum)
//
// The seed is made with the token's codes, and takes the format's bias off.
#pragma once

#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

/// Narrow codes are so small that the products of half a run fit 16 bits.
enum class CodeRange : uint8_t { kNarrow, kWide, kSigned };

/// What the kernels take off a format's codes. Smaller products allow longer runs, and an offset can make up for it.
template <class Format>
inline constexpr int kCentreOf =
    Format::kHasOffset && Format::kMaxCode > 15 ? (Format::kMaxCode + 1) / 2 : Format::kCodeBias;

template <class Format>
inline constexpr int kLargestProductOf = max_of(kCentreOf<Format>, Format::kMaxCode - kCentreOf<Format>) * 127;

}  // namespace ferrule::cpu
