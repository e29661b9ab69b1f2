#pragma once

#include <cstdint>

namespace ferrule {

enum class DType : std::uint8_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kBFloat16 = 2,
  kFloat64 = 3,
  kFloat8E4M3 = 4,
  kUInt8 = 5,
  kInt8 = 6,
  kInt16 = 7,
  kInt32 = 8,
  kInt64 = 9,
  kBool = 10,
  kOther = 255,  // A framework's type that no op accepts.
};

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

/// PyTorch's name for the type.
constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "uint8",
                                    "int8",    "int16",   "int32",    "int64",   "bool"};
  return dtype <= DType::kBool ? kNames[static_cast<int>(dtype)] : "an unsupported dtype";
}

}  // namespace ferrule
