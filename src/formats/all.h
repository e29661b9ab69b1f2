#pragma once

#include "formats/fp4.h"
#include "formats/iq1.h"
#include "formats/iq2.h"
#include "formats/iq3.h"
#include "formats/iq4.h"
#include "formats/low_bit_blocks.h"
#include "formats/nibble_blocks.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4_k.h"
#include "formats/q5_k.h"
#include "formats/q6_k.h"
#include "formats/q8_0.h"

namespace ferrule::formats {

/// Every back end builds its kernels for this list.
using All = TypeList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S,
                     IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, MXFP4, NVFP4, Q1_0, Q2_0, TQ1_0, TQ2_0>;

template <class Result, class Visit, class... Formats>
Result visit_among(TypeList<Formats...> /*list*/, QuantType type, const Visit& visit) {
  Result result{};
  ((type == Formats::kType ? void(result = visit(Formats{})) : void()), ...);
  return result;
}

/// Returns `visit(Format{})` for the format of `type`, or an empty result if there is none.
template <class Visit>
auto visit_format(QuantType type, const Visit& visit) {
  return visit_among<decltype(visit(Q4_0{}))>(All{}, type, visit);
}

/// F32, F16 and BF16 have no blocks, and no description.
constexpr bool is_float_type(QuantType type) {
  return type == QuantType::kF32 || type == QuantType::kF16 || type == QuantType::kBF16;
}

constexpr DType float_dtype(QuantType type) {
  if (type == QuantType::kF32) return DType::kFloat32;
  return type == QuantType::kF16 ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace ferrule::formats
