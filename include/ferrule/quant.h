#pragma once

#include <optional>

#include "ferrule/context.h"
#include "ferrule/quant_type.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// GGUF rows: uint8 [..., row_bytes]. F32, F16 and BF16 rows may also come in their own dtype, as [..., K].
struct Weight {
  TensorView data;
  QuantType type;
  WeightLayout layout = WeightLayout::kGguf;
};

/// out [..., K] = the weight's values, exactly as ggml decodes them, rounded to out's dtype.
FERRULE_API Status dequantize(const Context& context, const TensorView& out, const Weight& weight);

/// out (uint8 [..., row_bytes]) = `values` [..., K] in blocks of `type`. `importance`, float32 [K], weighs each
/// column's squared error in the search for the scales.
FERRULE_API Status quantize(const Context& context, const TensorView& out, const TensorView& values, QuantType type,
                            const std::optional<TensorView>& importance = {});

/// out [..., N] = x [..., K] times the transpose of weight [N, K].
FERRULE_API Status quantized_matmul(const Context& context, const TensorView& out, const TensorView& x,
                                    const Weight& weight);

/// out [T, k, N] = each token of x times the transposes of its k experts, from weight [E, N, K] by `expert_ids` [T, k].
/// x is [T, K], or [T, k, K] with a row for each expert. A negative id gives zeros. Otherwise the expert's row of
/// `bias` [E, N] is added to the rounded product.
FERRULE_API Status quantized_moe(const Context& context, const TensorView& out, const TensorView& x,
                                 const Weight& weight, const TensorView& expert_ids,
                                 const std::optional<TensorView>& bias = {});

/// out [..., K] = the weight's rows at `ids` [...].
FERRULE_API Status quantized_embedding(const Context& context, const TensorView& out, const TensorView& ids,
                                       const Weight& weight);

/// The layout in which the context's back end runs this weight fastest.
FERRULE_API WeightLayout packed_layout(const Context& context, const Weight& weight);

/// Copies a weight into `out` in the given layout, `kGguf` included. `out` has the weight's shape and dtype.
FERRULE_API Status pack(const Context& context, const TensorView& out, WeightLayout layout, const Weight& weight);

}  // namespace ferrule
