// The float types in terms of double, written apart from the library's own conversions.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "conformance/expect.h"

namespace ferrule::conformance {

inline constexpr std::array kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// The spacing of `dtype` at `value`.
double ulp(double value, DType dtype);

/// To nearest even, with infinity past the largest value.
double rounded(double value, DType dtype);
Values rounded(Values values, DType dtype);

/// An element's bytes, little-endian. Floats are rounded.
std::uint64_t encode(double value, DType dtype);
double decode(std::uint64_t bits, DType dtype);

}  // namespace ferrule::conformance
