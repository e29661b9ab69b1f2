#include "conformance/numbers.h"

#include <algorithm>
#include <bit>

namespace ferrule::conformance {
namespace {

struct FloatFormat {
  int fraction_bits;
  int exponent_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  std::uint64_t infinity() const { return ((std::uint64_t{1} << exponent_bits) - 1) << fraction_bits; }
  std::uint64_t sign() const { return std::uint64_t{1} << (fraction_bits + exponent_bits); }
  int exponent_of(double value) const { return std::max(value == 0 ? INT32_MIN : std::ilogb(value), 1 - bias()); }
};

bool is_float(DType dtype) { return std::ranges::find(kFloatTypes, dtype) != kFloatTypes.end(); }

FloatFormat format_of(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 5};
  return dtype == DType::kBFloat16 ? FloatFormat{7, 8} : FloatFormat{23, 8};
}

}  // namespace

double ulp(double value, DType dtype) {
  const FloatFormat format = format_of(dtype);
  return std::isfinite(value) ? std::ldexp(1.0, format.exponent_of(value) - format.fraction_bits) : 0;
}

double rounded(double value, DType dtype) { return decode(encode(value, dtype), dtype); }

Values rounded(Values values, DType dtype) {
  for (double& value : values) value = rounded(value, dtype);
  return values;
}

std::uint64_t encode(double value, DType dtype) {
  if (!is_float(dtype)) return static_cast<std::uint64_t>(static_cast<std::int64_t>(value));
  const FloatFormat format = format_of(dtype);
  const std::uint64_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isnan(value)) return format.sign() - 1;
  if (std::isinf(value)) return sign | format.infinity();
  // The leading 1 of the significand adds the exponent's last 1, and a carry from rounding another.
  const auto significand = static_cast<std::uint64_t>(std::nearbyint(std::abs(value) / ulp(value, dtype)));
  const auto exponent = static_cast<std::uint64_t>(format.exponent_of(value) + format.bias() - 1);
  return sign | std::min((exponent << format.fraction_bits) + significand, format.infinity());
}

double decode(std::uint64_t bits, DType dtype) {
  if (dtype == DType::kInt32) return static_cast<std::int32_t>(bits);
  if (!is_float(dtype)) return static_cast<double>(static_cast<std::int64_t>(bits));
  if (dtype == DType::kFloat32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const FloatFormat format = format_of(dtype);
  const std::uint64_t rest = bits & (format.sign() - 1);
  if (rest > format.infinity()) return NAN;
  const int exponent = std::max(static_cast<int>(rest >> format.fraction_bits), 1);
  const auto significand =
      static_cast<double>(rest - (static_cast<std::uint64_t>(exponent - 1) << format.fraction_bits));
  const double size =
      rest == format.infinity() ? INFINITY : std::ldexp(significand, exponent - format.bias() - format.fraction_bits);
  return (bits & format.sign()) != 0 ? -size : size;
}

}  // namespace ferrule::conformance
