#include <algorithm>

#include "formats/all.h"

namespace ferrule {
namespace {

using enum QuantType;

template <class Format>
constexpr QuantTypeInfo info_of_format(const char* name) {
  return {Format::kType, name, Format::kBlockSize, Format::kBlockBytes};
}

constexpr QuantTypeInfo kTypes[] = {
    {kF32, "F32", 1, 4, DType::kFloat32},
    {kF16, "F16", 1, 2, DType::kFloat16},
    {kBF16, "BF16", 1, 2, DType::kBFloat16},
    {kF64, "F64", 1, 8, DType::kFloat64},
    {kF8_E4M3, "F8_E4M3", 1, 1, DType::kFloat8E4M3},
    {kI8, "I8", 1, 1, DType::kInt8},
    {kI16, "I16", 1, 2, DType::kInt16},
    {kI32, "I32", 1, 4, DType::kInt32},
    {kI64, "I64", 1, 8, DType::kInt64},
    info_of_format<formats::Q4_0>("Q4_0"),
    info_of_format<formats::Q4_1>("Q4_1"),
    info_of_format<formats::Q5_0>("Q5_0"),
    info_of_format<formats::Q5_1>("Q5_1"),
    info_of_format<formats::Q8_0>("Q8_0"),
    info_of_format<formats::IQ4_NL>("IQ4_NL"),
    info_of_format<formats::MXFP4>("MXFP4"),
    info_of_format<formats::NVFP4>("NVFP4"),
    info_of_format<formats::Q2_0>("Q2_0"),
    info_of_format<formats::Q1_0>("Q1_0"),
    info_of_format<formats::Q2_K>("Q2_K"),
    info_of_format<formats::Q3_K>("Q3_K"),
    info_of_format<formats::Q4_K>("Q4_K"),
    info_of_format<formats::Q5_K>("Q5_K"),
    info_of_format<formats::Q6_K>("Q6_K"),
    info_of_format<formats::TQ1_0>("TQ1_0"),
    info_of_format<formats::TQ2_0>("TQ2_0"),
    info_of_format<formats::IQ1_S>("IQ1_S"),
    info_of_format<formats::IQ1_M>("IQ1_M"),
    info_of_format<formats::IQ2_XXS>("IQ2_XXS"),
    info_of_format<formats::IQ2_XS>("IQ2_XS"),
    info_of_format<formats::IQ2_S>("IQ2_S"),
    info_of_format<formats::IQ3_XXS>("IQ3_XXS"),
    info_of_format<formats::IQ3_S>("IQ3_S"),
    info_of_format<formats::IQ4_XS>("IQ4_XS"),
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
         formats::visit_format(type, []<class Format>(Format) { return Format::kCanQuantize; });
}

}  // namespace ferrule
