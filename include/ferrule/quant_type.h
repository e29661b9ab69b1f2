#pragma once

#include <cstdint>
#include <span>

#include "ferrule/dtype.h"
#include "ferrule/export.h"

namespace ferrule {

/// The tensor types of GGUF, with ggml's ids.
enum class QuantType : std::int32_t {  // NOLINT(performance-enum-size): ids from files and callers are 32-bit.
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ2_XXS = 16,
  kIQ2_XS = 17,
  kIQ3_XXS = 18,
  kIQ1_S = 19,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ2_S = 22,
  kIQ4_XS = 23,
  kI8 = 24,
  kI16 = 25,
  kI32 = 26,
  kI64 = 27,
  kF64 = 28,
  kIQ1_M = 29,
  kBF16 = 30,
  kTQ1_0 = 34,
  kTQ2_0 = 35,
  kMXFP4 = 39,
  kNVFP4 = 40,
  kQ1_0 = 41,
  kQ2_0 = 42,
  kF8_E4M3 = 43,
};

struct QuantTypeInfo {
  QuantType type;
  const char* name;
  int block_size;  // Values in a block; 1 for plain numbers.
  int block_bytes;
  DType dtype = DType::kUInt8;  // What a tensor of this type is stored as.
};

/// Every type that a file may hold.
FERRULE_API std::span<const QuantTypeInfo> quant_types();
/// Null for an unknown id.
FERRULE_API const QuantTypeInfo* info_of(QuantType type);
/// Whether the ops take weights of this type.
FERRULE_API bool can_dequantize(QuantType type);
/// Whether `quantize` can produce this type.
FERRULE_API bool can_quantize(QuantType type);

/// The order of a weight's bytes. Only `kGguf` is stable between releases: store no other.
enum class WeightLayout : std::uint8_t { kGguf = 0, kInterleaved = 1 };

}  // namespace ferrule
