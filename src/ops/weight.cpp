#include "ops/weight.h"

#include "formats/all.h"

namespace ferrule {
namespace {

int alignment_of(QuantType type) {
  if (formats::is_float_type(type)) return size_of(formats::float_dtype(type));
  return formats::visit_format(type, []<class Format>(Format) { return Format::kAlignment; });
}

int64_t row_bytes_of(const Weight& weight) { return weight.data.size(-1) * size_of(weight.data.dtype()); }

}  // namespace

void check_quant_type(Check& check, QuantType type, bool (*is_allowed)(QuantType)) {
  if (is_allowed(type)) return;
  std::string names;
  for (const QuantTypeInfo& info : quant_types()) {
    if (is_allowed(info.type)) names += text(names.empty() ? "" : ", ", info.name);
  }
  const QuantTypeInfo* info = info_of(type);
  check.that(false, "qtype must be one of ", names, ", got ", info ? info->name : text(static_cast<int>(type)));
}

void check_layout(Check& check, WeightLayout layout, const Weight& weight) {
  const bool can_interleave = weight.data.device().type == DeviceType::kCpu && !formats::is_float_type(weight.type);
  check.that(layout == WeightLayout::kGguf || (layout == WeightLayout::kInterleaved && can_interleave),
             "layout must be GGUF's (0) or, for blocks on the cpu, interleaved (1), got ", static_cast<int>(layout));
}

void check_weight(Check& check, const Weight& weight) {
  check_quant_type(check, weight.type, can_dequantize);
  check.tensor("weight", weight.data).has_rows("weight", weight.data);
  if (!check) return;
  const QuantTypeInfo& info = *info_of(weight.type);
  if (formats::is_float_type(weight.type)) {
    check.dtype("weight", weight.data, {info.dtype, DType::kUInt8});
  } else {
    check.dtype("weight", weight.data, {DType::kUInt8});
  }
  check.that(row_bytes_of(weight) % info.block_bytes == 0, "weight must have rows of whole ", info.name, " blocks (",
             info.block_bytes, " bytes each), got rows of ", row_bytes_of(weight), " bytes");
  check_layout(check, weight.layout, weight);
}

void check_matrix(Check& check, const Weight& weight) {
  check_weight(check, weight);
  check.rank("weight", weight.data, 2);
}

Weight as_weight(const TensorView& values) {
  return {values, std::ranges::find(quant_types(), values.dtype(), &QuantTypeInfo::dtype)->type};
}

int64_t width_of(const Weight& weight) {
  const QuantTypeInfo& info = *info_of(weight.type);
  return row_bytes_of(weight) / info.block_bytes * info.block_size;
}

WeightRows stored_rows(Call& call, const Weight& weight) {
  const TensorView& data = weight.data;
  const bool is_empty = data.element_count() == 0;  // A lookup in an empty table still has ids to refuse.
  const Rows bytes =
      is_empty ? Rows{}
               : call.input(data, {alignment_of(weight.type), weight.layout != WeightLayout::kGguf}).as_bytes();
  return {bytes, width_of(weight), data.rank() > 1 ? data.size(-2) : 1, weight.type,
          is_empty ? WeightLayout::kGguf : weight.layout};
}

WeightRows readable_rows(Call& call, const Weight& weight) {
  return call.in_readable_layout(stored_rows(call, weight));
}

}  // namespace ferrule
