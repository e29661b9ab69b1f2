#include <algorithm>

#include "formats/all.h"

namespace ferrule {
namespace {

using enum QuantType;

constexpr QuantTypeInfo kTypes[] = {
    {kF32, "F32", 1, 4, DType::kFloat32},
    {kF16, "F16", 1, 2, DType::kFloat16},
    {kBF16, "BF16", 1, 2, DType::kBFloat16},
    {kF64, "F64", 1, 8, DType::kFloat64},
    {kI8, "I8", 1, 1, DType::kInt8},
    {kI16, "I16", 1, 2, DType::kInt16},
    {kI32, "I32", 1, 4, DType::kInt32},
    {kI64, "I64", 1, 8, DType::kInt64},
    {kQ4_0, "Q4_0", 32, 18},
    {kQ4_1, "Q4_1", 32, 20},
    {kQ5_0, "Q5_0", 32, 22},
    {kQ5_1, "Q5_1", 32, 24},
    {kQ8_0, "Q8_0", 32, 34},
    {kIQ4_NL, "IQ4_NL", 32, 18},
    {kMXFP4, "MXFP4", 32, 17},
    {kNVFP4, "NVFP4", 64, 36},
    {kQ2_0, "Q2_0", 64, 18},
    {kQ1_0, "Q1_0", 128, 18},
    {kQ2_K, "Q2_K", 256, 84},
    {kQ3_K, "Q3_K", 256, 110},
    {kQ4_K, "Q4_K", 256, 144},
    {kQ5_K, "Q5_K", 256, 176},
    {kQ6_K, "Q6_K", 256, 210},
    {kTQ1_0, "TQ1_0", 256, 54},
    {kTQ2_0, "TQ2_0", 256, 66},
    {kIQ1_S, "IQ1_S", 256, 50},
    {kIQ1_M, "IQ1_M", 256, 56},
    {kIQ2_XXS, "IQ2_XXS", 256, 66},
    {kIQ2_XS, "IQ2_XS", 256, 74},
    {kIQ2_S, "IQ2_S", 256, 82},
    {kIQ3_XXS, "IQ3_XXS", 256, 98},
    {kIQ3_S, "IQ3_S", 256, 110},
    {kIQ4_XS, "IQ4_XS", 256, 136},
};

}  // namespace

std::span<const QuantTypeInfo> quant_types() { return kTypes; }

const QuantTypeInfo* info_of(QuantType type) {
  const auto* found = std::ranges::find(kTypes, type, &QuantTypeInfo::type);
  return found == std::end(kTypes) ? nullptr : found;
}

bool can_dequantize(QuantType type) {
  return formats::is_float_type(type) || formats::visit_format(type, [](auto /*format*/) { return true; });
}

bool can_quantize(QuantType type) {
  return formats::is_float_type(type) ||
         formats::visit_format(type, []<class Format>(Format) { return Format::kCanEncode; });
}

}  // namespace ferrule
