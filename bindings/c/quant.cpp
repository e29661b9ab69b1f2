#include "ferrule/quant.h"

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

namespace {

WeightLayout layout_of(int32_t layout) { return member("layout", layout, WeightLayout::kInterleaved); }

Weight weight_of(const ferrule_weight* weight) {
  const auto& [data, type, layout] = given("weight", weight);
  return {view("weight", &data), static_cast<QuantType>(type), layout_of(layout)};
}

}  // namespace

ferrule_status ferrule_describe_quant_type(int32_t type, ferrule_quant_type* description) {
  return guarded("describe_quant_type", [&] {
    const QuantTypeInfo* info = info_of(static_cast<QuantType>(type));
    if (info == nullptr) throw std::invalid_argument(text("type must be a GGUF type, got ", type));
    given("description", description) = {
        info->name, type, info->block_size, info->block_bytes, can_dequantize(info->type), can_quantize(info->type)};
    return Status();
  });
}

ferrule_status ferrule_dequantize(const ferrule_context* context, const ferrule_tensor* out,
                                  const ferrule_weight* weight) {
  return run_op("dequantize", context,
                [&](const Context& in) { return dequantize(in, FERRULE_VIEW(out), weight_of(weight)); });
}

ferrule_status ferrule_quantize(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* values,
                                int32_t type) {
  return ferrule_quantize_with_importance(context, out, values, type, nullptr);
}

ferrule_status ferrule_quantize_with_importance(const ferrule_context* context, const ferrule_tensor* out,
                                                const ferrule_tensor* values, int32_t type,
                                                const ferrule_tensor* importance) {
  return run_op("quantize", context, [&](const Context& in) {
    return quantize(in, FERRULE_VIEW(out), FERRULE_VIEW(values), static_cast<QuantType>(type),
                    FERRULE_OPTIONAL(importance));
  });
}

ferrule_status ferrule_quantized_matmul(const ferrule_context* context, const ferrule_tensor* out,
                                        const ferrule_tensor* x, const ferrule_weight* weight) {
  return run_op("quantized_matmul", context, [&](const Context& in) {
    return quantized_matmul(in, FERRULE_VIEW(out), FERRULE_VIEW(x), weight_of(weight));
  });
}

ferrule_status ferrule_quantized_moe(const ferrule_context* context, const ferrule_tensor* out, const ferrule_tensor* x,
                                     const ferrule_weight* weight, const ferrule_tensor* expert_ids) {
  return ferrule_quantized_moe_with_bias(context, out, x, weight, expert_ids, nullptr);
}

ferrule_status ferrule_quantized_moe_with_bias(const ferrule_context* context, const ferrule_tensor* out,
                                               const ferrule_tensor* x, const ferrule_weight* weight,
                                               const ferrule_tensor* expert_ids, const ferrule_tensor* bias) {
  return run_op("quantized_moe", context, [&](const Context& in) {
    return quantized_moe(in, FERRULE_VIEW(out), FERRULE_VIEW(x), weight_of(weight), FERRULE_VIEW(expert_ids),
                         FERRULE_OPTIONAL(bias));
  });
}

ferrule_status ferrule_quantized_embedding(const ferrule_context* context, const ferrule_tensor* out,
                                           const ferrule_tensor* ids, const ferrule_weight* weight) {
  return run_op("quantized_embedding", context, [&](const Context& in) {
    return quantized_embedding(in, FERRULE_VIEW(out), FERRULE_VIEW(ids), weight_of(weight));
  });
}

ferrule_status ferrule_packed_layout(const ferrule_context* context, const ferrule_weight* weight, int32_t* layout) {
  return run_op("packed_layout", context, [&](const Context& in) {
    const Weight checked = weight_of(weight);
    require(can_dequantize(checked.type), "type must be a supported GGUF type, got ", weight->type);
    given("layout", layout) = static_cast<int32_t>(packed_layout(in, checked));
    return Status();
  });
}

ferrule_status ferrule_pack(const ferrule_context* context, const ferrule_tensor* out, int32_t layout,
                            const ferrule_weight* weight) {
  return run_op("pack", context,
                [&](const Context& in) { return pack(in, FERRULE_VIEW(out), layout_of(layout), weight_of(weight)); });
}
