#include "ferrule/quant.h"

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

// Out of range, it becomes a value that the op refuses.
QuantType type_of(int64_t id) { return static_cast<QuantType>(std::clamp<int64_t>(id, INT32_MIN, INT32_MAX)); }

Weight weight_of(const Tensor& data, int64_t qtype, int64_t layout) {
  return {view(data), type_of(qtype), enum_of<WeightLayout>(layout)};
}

int64_t width_of(const Tensor& weight, int64_t qtype) {
  const QuantTypeInfo* info = info_of(type_of(qtype));
  const int64_t row_bytes = last_size(weight) * static_cast<int64_t>(weight.element_size());
  return info == nullptr ? 0 : row_bytes / info->block_bytes * info->block_size;
}

void dequantize_into(const Tensor& out, const Tensor& weight, int64_t qtype, int64_t layout) {
  const Scope scope("dequantize", weight);
  scope.finish(ferrule::dequantize(scope.context(), view(out), weight_of(weight, qtype, layout)), out, weight, qtype,
               layout);
}

Tensor dequantize(const Tensor& weight, int64_t qtype, int64_t layout, ScalarType dtype) {
  Tensor out = allocate(weight, with_last_size(weight, width_of(weight, qtype)), dtype);
  dequantize_into(out, weight, qtype, layout);
  return out;
}

void quantize_into(const Tensor& out, const Tensor& values, int64_t qtype, const MaybeTensor& importance) {
  const Scope scope("quantize", values);
  scope.finish(ferrule::quantize(scope.context(), view(out), view(values), type_of(qtype), view(importance)), out,
               values, qtype, importance);
}

Tensor quantize(const Tensor& values, int64_t qtype, const MaybeTensor& importance) {
  const QuantTypeInfo* info = info_of(type_of(qtype));
  const int64_t row_bytes = info == nullptr ? 0 : last_size(values) / info->block_size * info->block_bytes;
  Tensor out = allocate(values, with_last_size(values, row_bytes), ScalarType::Byte);
  quantize_into(out, values, qtype, importance);
  return out;
}

void quantized_matmul_into(const Tensor& out, const Tensor& x, const Tensor& weight, int64_t qtype, int64_t layout) {
  const Scope scope("quantized_matmul", x);
  scope.finish(ferrule::quantized_matmul(scope.context(), view(out), view(x), weight_of(weight, qtype, layout)), out, x,
               weight, qtype, layout);
}

Tensor quantized_matmul(const Tensor& x, const Tensor& weight, int64_t qtype, int64_t layout) {
  Tensor out = allocate(x, with_last_size(x, weight.dim() == 2 ? weight.size(0) : 0));
  quantized_matmul_into(out, x, weight, qtype, layout);
  return out;
}

void quantized_moe_into(const Tensor& out, const Tensor& x, const Tensor& weight, int64_t qtype, int64_t layout,
                        const Tensor& expert_ids, const MaybeTensor& bias) {
  const Scope scope("quantized_moe", x);
  scope.finish(ferrule::quantized_moe(scope.context(), view(out), view(x), weight_of(weight, qtype, layout),
                                      view(expert_ids), view(bias)),
               out, x, weight, qtype, layout, expert_ids, bias);
}

Tensor quantized_moe(const Tensor& x, const Tensor& weight, int64_t qtype, int64_t layout, const Tensor& expert_ids,
                     const MaybeTensor& bias) {
  Dims shape = shape_of(expert_ids);
  shape.push_back(weight.dim() == 3 ? weight.size(1) : 0);
  Tensor out = allocate(x, shape);
  quantized_moe_into(out, x, weight, qtype, layout, expert_ids, bias);
  return out;
}

void quantized_embedding_into(const Tensor& out, const Tensor& ids, const Tensor& weight, int64_t qtype,
                              int64_t layout) {
  const Scope scope("quantized_embedding", weight);
  scope.finish(ferrule::quantized_embedding(scope.context(), view(out), view(ids), weight_of(weight, qtype, layout)),
               out, ids, weight, qtype, layout);
}

Tensor quantized_embedding(const Tensor& ids, const Tensor& weight, int64_t qtype, int64_t layout, ScalarType dtype) {
  Dims shape = shape_of(ids);
  shape.push_back(width_of(weight, qtype));
  Tensor out = allocate(weight, shape, dtype);
  quantized_embedding_into(out, ids, weight, qtype, layout);
  return out;
}

Tensor pack(const Tensor& weight, int64_t qtype, int64_t layout, int64_t to_layout) {
  Tensor out = allocate(weight, shape_of(weight));
  // The native formulas unpack through this op, so a change of layout cannot fall back on them.
  const Scope scope("pack", weight, layout == to_layout);
  scope.finish(
      ferrule::pack(scope.context(), view(out), enum_of<WeightLayout>(to_layout), weight_of(weight, qtype, layout)),
      out, weight);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<dequantize, dequantize_into>("dequantize", "Tensor(a!) out", "Tensor weight, int qtype, int layout",
                                           "ScalarType dtype");
  define_both<quantize, quantize_into>("quantize", "Tensor(a!) out",
                                       "Tensor values, int qtype, Tensor? importance=None");
  define_both<quantized_matmul, quantized_matmul_into>("quantized_matmul", "Tensor(a!) out",
                                                       "Tensor x, Tensor weight, int qtype, int layout");
  define_both<quantized_moe, quantized_moe_into>(
      "quantized_moe", "Tensor(a!) out",
      "Tensor x, Tensor weight, int qtype, int layout, Tensor expert_ids, Tensor? bias=None");
  define_both<quantized_embedding, quantized_embedding_into>(
      "quantized_embedding", "Tensor(a!) out", "Tensor ids, Tensor weight, int qtype, int layout", "ScalarType dtype");
  define<pack>("pack(Tensor weight, int qtype, int layout, int to_layout) -> Tensor");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
