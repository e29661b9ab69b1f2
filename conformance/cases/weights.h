// Weights for the cases. Their values come from the reference back end, which the Python tests hold to `gguf`.
#pragma once

#include "conformance/fixture.h"
#include "ferrule/quant.h"

namespace ferrule::conformance {

struct Matrix {
  QuantTypeInfo type;
  std::int64_t rows;
  std::int64_t width;
  Values bytes;
  Values values;

  Dims byte_shape() const { return {rows, width / type.block_size * type.block_bytes}; }
};

/// Every type that the ops take.
std::vector<QuantTypeInfo> weight_types();

/// Random bits in every field, with scales of a usual size.
Matrix random_blocks(Fixture& fixture, const QuantTypeInfo& type, std::int64_t rows, std::int64_t width);
Matrix quantized(const QuantTypeInfo& type, std::int64_t rows, std::int64_t width, const Values& values,
                 const Values& importance = {});
Matrix from_bytes(const QuantTypeInfo& type, std::int64_t rows, std::int64_t width, const Values& bytes);

/// A weight on the rig's device.
struct Placed {
  Tensor tensor;
  Weight weight;
};

Placed place(Fixture& fixture, const Matrix& matrix, Layout layout = Layout::kDense);
Placed packed(Fixture& fixture, const Placed& plain);

/// The relative error of a weight inside a product. A GPU may round its scale, its offset and its value to bf16.
inline double weight_error(const Fixture& fixture) { return fixture.on_host() ? 1.0 / 256 : 3.0 / 256; }

}  // namespace ferrule::conformance
