#include "conformance/cases/weights.h"

#include <algorithm>
#include <iterator>

namespace ferrule::conformance {
namespace {

constexpr Context kReference{.backend = "reference"};

}  // namespace

std::vector<QuantTypeInfo> weight_types() {
  std::vector<QuantTypeInfo> types;
  std::ranges::copy_if(quant_types(), std::back_inserter(types), can_dequantize, &QuantTypeInfo::type);
  return types;
}

Matrix from_bytes(const QuantTypeInfo& type, int64_t rows, int64_t width, const Values& bytes) {
  Matrix matrix{type, rows, width, bytes, {}};
  const Bytes raw(bytes.begin(), bytes.end());
  std::vector<float> values(rows * width);
  expect_ok(dequantize(kReference, TensorView::contiguous(values.data(), DType::kFloat32, {rows, width}),
                       {TensorView::contiguous(raw.data(), DType::kUInt8, matrix.byte_shape()), type.type}));
  matrix.values.assign(values.begin(), values.end());
  return matrix;
}

Matrix quantized(const QuantTypeInfo& type, int64_t rows, int64_t width, const Values& values,
                 const Values& importance) {
  const std::vector<float> floats(values.begin(), values.end());
  const std::vector<float> weights(importance.begin(), importance.end());
  std::optional<TensorView> given;
  if (!weights.empty()) given = TensorView::contiguous(weights.data(), DType::kFloat32, {width});
  const Dims shape = Matrix{type, rows, width, {}, {}}.byte_shape();
  Bytes raw(count_of(shape));
  expect_ok(quantize(kReference, TensorView::contiguous(raw.data(), DType::kUInt8, shape),
                     TensorView::contiguous(floats.data(), DType::kFloat32, {rows, width}), type.type, given));
  return from_bytes(type, rows, width, {raw.begin(), raw.end()});
}

Matrix random_blocks(Fixture& fixture, const QuantTypeInfo& type, int64_t rows, int64_t width) {
  if (type.block_size == 1) return quantized(type, rows, width, fixture.normal(rows * width, DType::kFloat32));
  // Drawing blocks until one has values of a usual size needs no knowledge of the format.
  constexpr size_t kPoolSize = 61;
  std::vector<Values> pool;
  while (pool.size() < kPoolSize) {
    Values bytes(type.block_bytes);
    for (double& byte : bytes) byte = static_cast<double>(fixture.below(256));
    const Values values = from_bytes(type, 1, type.block_size, bytes).values;
    if (std::ranges::all_of(values, [](double value) { return std::abs(value) < 4; }) &&
        std::ranges::any_of(values, [](double value) { return std::abs(value) > 0.25; })) {
      pool.push_back(bytes);
    }
  }
  Values bytes;
  for (int64_t block = 0; block < rows * width / type.block_size; ++block) {
    std::ranges::copy(pool[fixture.below(kPoolSize)], std::back_inserter(bytes));
  }
  return from_bytes(type, rows, width, bytes);
}

Placed place(Fixture& fixture, const Matrix& matrix, Layout layout) {
  const Tensor tensor = fixture.input(DType::kUInt8, matrix.byte_shape(), matrix.bytes, layout);
  return {tensor, {tensor, matrix.type.type}};
}

Placed packed(Fixture& fixture, const Placed& plain) {
  const WeightLayout layout = packed_layout(fixture.context(), plain.weight);
  const Tensor tensor = fixture.output(DType::kUInt8, plain.weight.data.shape());
  fixture.run([&](const Context& context) { return pack(context, tensor, layout, plain.weight); });
  return {tensor, {tensor, plain.weight.type, layout}};
}

}  // namespace ferrule::conformance
