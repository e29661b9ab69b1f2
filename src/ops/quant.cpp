#include "formats/all.h"
#include "ops/views.h"
#include "ops/weight.h"

namespace ferrule {

Status dequantize(const Context& context, const TensorView& out, const Weight& weight) {
  Check check("dequantize");
  check_weight(check, weight);
  if (!check) return check.error();
  check.output("out", out).floating("out", out).shape("out", out, with_width(weight.data.shape(), width_of(weight)));
  if (!check) return check.error();

  Call call(context, "dequantize", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  return call.run(DequantizeArgs{call.output(out), readable_rows(call, weight), {}});
}

Status quantize(const Context& context, const TensorView& out, const TensorView& values, QuantType type,
                const std::optional<TensorView>& importance) {
  Check check("quantize");
  check_quant_type(check, type, can_quantize);
  check.floats("values", values).has_rows("values", values);
  if (!check) return check.error();
  const QuantTypeInfo& info = *info_of(type);
  const int64_t width = values.size(-1);
  check.that(width % info.block_size == 0, "values must have rows of whole ", info.name, " blocks (", info.block_size,
             " values each), got rows of ", width);
  if (importance) check.dtype("importance", *importance, {DType::kFloat32}).shape("importance", *importance, {width});
  check.output("out", out).dtype("out", out, {DType::kUInt8});
  check.shape("out", out, with_width(values.shape(), width / info.block_size * info.block_bytes));
  if (!check) return check.error();

  Call call(context, "quantize", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  if (!formats::is_float_type(type)) {
    const auto* weights = importance ? static_cast<const float*>(call.contiguous_input(*importance)) : nullptr;
    return call.run(QuantizeArgs{call.output(out), call.input(values), type, weights});
  }

  // A change of float type runs as a dequantisation from one type to the other.
  Rows converted = call.output(out, {.alignment = info.block_bytes});
  converted.dtype = info.dtype;
  converted.width = width;
  return call.run(DequantizeArgs{converted, stored_rows(call, as_weight(values)), {}});
}

Status quantized_matmul(const Context& context, const TensorView& out, const TensorView& x, const Weight& weight) {
  Check check("quantized_matmul");
  check.floats("x", x).has_rows("x", x);
  check_matrix(check, weight);
  if (!check) return check.error();
  check.that(x.size(-1) == width_of(weight), "x must have rows of ", width_of(weight), " values, as the ",
             info_of(weight.type)->name, " weight has, got shape ", x.shape());
  check.output("out", out).dtype("out", out, {x.dtype()}).shape("out", out, with_width(x.shape(), weight.data.size(0)));
  if (!check) return check.error();

  Call call(context, "quantized_matmul", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  if (x.size(-1) == 0) return call.run(FillArgs{call.output(out).as_bytes(), 0});
  return call.run(MatmulArgs{call.output(out), call.input(x), readable_rows(call, weight)});
}

Status quantized_moe(const Context& context, const TensorView& out, const TensorView& x, const Weight& weight,
                     const TensorView& expert_ids, const std::optional<TensorView>& bias) {
  Check check("quantized_moe");
  check.floats("x", x);
  check_weight(check, weight);
  check.rank("weight", weight.data, 3);
  check.indices("expert_ids", expert_ids);
  check.rank("expert_ids", expert_ids, 2);
  if (!check) return check.error();
  const int64_t tokens = expert_ids.size(0);
  const int64_t chosen = expert_ids.size(1);
  const Dims shared{tokens, width_of(weight)};
  const Dims separate{tokens, chosen, width_of(weight)};
  check.that(x.shape() == shared || x.shape() == separate, "x must have shape ", shared, " or ", separate, ", got ",
             x.shape());
  if (bias) check.floats("bias", *bias).shape("bias", *bias, without_width(weight.data.shape()));
  check.output("out", out).dtype("out", out, {x.dtype()}).shape("out", out, {tokens, chosen, weight.data.size(1)});
  if (!check) return check.error();

  Call call(context, "quantized_moe", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  const Rows product = call.output(out);
  const Indices ids = call.indices(expert_ids);
  const auto finish = [&](const auto& args) {
    if (!bias) return call.run(args);
    const Rows addend = call.input(*bias);
    call.run_first(args);
    return call.run(GateArgs{product, product, ActivationFn::kNone, {}, addend, ids});
  };
  if (x.size(-1) == 0) return finish(FillArgs{product.as_bytes(), 0});
  return finish(MatmulArgs{product, call.input(x), readable_rows(call, weight), true, ids, weight.data.size(0),
                           x.rank() == 2 ? chosen : 1});
}

Status quantized_embedding(const Context& context, const TensorView& out, const TensorView& ids, const Weight& weight) {
  Check check("quantized_embedding");
  check_matrix(check, weight);
  check.indices("ids", ids);
  if (!check) return check.error();
  Dims shape = ids.shape();
  shape.push_back(width_of(weight));
  check.output("out", out).floating("out", out).shape("out", out, shape);
  if (!check) return check.error();

  Call call(context, "quantized_embedding", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  return call.run(DequantizeArgs{call.output(out), readable_rows(call, weight), call.indices(ids)});
}

WeightLayout packed_layout(const Context& context, const Weight& weight) {
  Target target;
  if (formats::is_float_type(weight.type) || !find_target(context, weight.data.device(), target)) {
    return WeightLayout::kGguf;
  }
  return target.backend->packed_layout;
}

Status pack(const Context& context, const TensorView& out, WeightLayout layout, const Weight& weight) {
  Check check("pack");
  check_weight(check, weight);
  check_layout(check, layout, weight);
  check.output("out", out).like("out", out, weight.data);
  if (!check) return check.error();

  // Only the CPU back end knows the interleaved layout.
  const bool interleaved = layout != WeightLayout::kGguf || weight.layout != WeightLayout::kGguf;
  Context packer = context;
  if (interleaved && !context.backend.starts_with("cpu")) packer.backend = {};
  Call call(packer, "pack", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  const Rows bytes = call.output(out, {.contiguous = layout != WeightLayout::kGguf}).as_bytes();
  return call.run(RepackArgs{bytes, layout, stored_rows(call, weight)});
}

}  // namespace ferrule
