#include <cmath>
#include <vector>

#include "backends/reference/kernels.h"
#include "base/float16.h"

namespace ferrule::reference {
namespace {

// The row that is normalised: x, or the rounded sum, which is stored on the way.
std::vector<double> input_row(const NormArgs& args, int64_t row) {
  const DType dtype = args.x.dtype;
  std::vector<double> values(args.x.width);
  for (int64_t i = 0; i < args.x.width; ++i) {
    float value = load_float(args.x.row(row), dtype, i);
    if (args.residual.data != nullptr) {
      store_float(args.total.row(row), dtype, i, value + load_float(args.residual.row(row), dtype, i));
      value = load_float(args.total.row(row), dtype, i);
    }
    values[i] = value;
  }
  return values;
}

}  // namespace

void run(const NormArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.x.count; ++row) {
    const std::vector<double> values = input_row(args, row);
    double squares = 0;
    for (const double value : values) squares += value * value;
    const double inverse_rms = 1 / std::sqrt(squares / static_cast<double>(args.x.width) + args.eps);
    for (int64_t i = 0; i < args.x.width; ++i) {
      const float gain =
          args.weight == nullptr ? 1 : args.weight_offset + load_float(args.weight, args.weight_dtype, i);
      store_float(args.out.row(row), args.out.dtype, i, static_cast<float>(values[i] * inverse_rms * gain));
    }
  }
}

}  // namespace ferrule::reference
