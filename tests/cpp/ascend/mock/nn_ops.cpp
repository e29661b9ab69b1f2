// The mock's libopapi_nn. Each op computes in fp32, and rounds to its output's dtype.
#include <cmath>

#include "runtime/layout.h"
#include "tests/cpp/ascend/mock/op.h"

using namespace ferrule;
using namespace ferrule::mock_cann;

namespace {

/// The mock normalises over the last axis only.
void require_weight(const char* name, const TensorView& weight, const TensorView& x) {
  require_shape(name, weight, {x.size(-1)});
  require(weight.dtype() == x.dtype() || weight.dtype() == DType::kFloat32, kInvalidArgument, name,
          " must be float32 or have x's dtype");
}

/// Divides each row by its root mean square, and returns the factors.
Floats normalise(Floats& values, int64_t width, double eps) {
  const int64_t rows = std::ssize(values) / width;
  Floats factors(rows);
  Floats squares(width);
  for (int64_t row = 0; row < rows; ++row) {
    float* x = &values[row * width];
    for (int64_t i = 0; i < width; ++i) squares[i] = x[i] * x[i];
    factors[row] = 1 / std::sqrt(row_mean(squares.data(), width, rows) + static_cast<float>(eps));
    for (int64_t i = 0; i < width; ++i) x[i] *= factors[row];
  }
  return factors;
}

template <class Combine>
void combine_rows(Floats& values, const TensorView& vector, Combine combine) {
  const Floats row = read(vector);
  for (size_t i = 0; i < values.size(); ++i) values[i] = combine(values[i], row[i % row.size()]);
}

/// CANN documents no rounding for these, so the mock takes the best.
Work activation(Plan& plan, const aclTensor* self, const aclTensor* out, bool is_silu) {
  const TensorView x = plan.input("self", self);
  const TensorView y = plan.output("out", out);
  require_like("out", y, x);
  return [=] {
    Floats values = read(x);
    for (float& value : values) value = static_cast<float>((is_silu ? value : 1) / (1 + std::exp(-double{value})));
    write(y, values);
  };
}

}  // namespace

aclnnStatus aclnnRmsNormGetWorkspaceSize(const aclTensor* x, const aclTensor* gamma, double eps, const aclTensor* out,
                                         const aclTensor* rstd, uint64_t* bytes, aclOpExecutor** executor) {
  return plan_op("aclnnRmsNorm", bytes, executor, [&](Plan& plan) {
    const TensorView in = plan.input("x", x);
    const TensorView weight = plan.input("gamma", gamma);
    const TensorView y = plan.output("yOut", out);
    const TensorView factors = plan.output("rstdOut", rstd);
    require_weight("gamma", weight, in);
    require_like("yOut", y, in);
    require_like("rstdOut", factors, TensorView::contiguous(nullptr, DType::kFloat32, reduced(in.shape())));
    require(eps >= 0, kInvalidArgument, "epsilon must be at least 0");
    // The op's page allows strided outputs, but its definition makes only the inputs dense.
    require(is_contiguous(y) && is_contiguous(factors), kInvalidArgument, "the outputs must be dense");
    return [=] {
      Floats values = read(in);
      write(factors, normalise(values, in.size(-1), eps));
      combine_rows(values, weight, std::multiplies());
      write(y, values);
    };
  });
}

aclnnStatus aclnnLayerNormGetWorkspaceSize(const aclTensor* x, const aclIntArray* normalized_shape,
                                           const aclTensor* weight, const aclTensor* bias, double eps, aclTensor* out,
                                           aclTensor* mean, aclTensor* rstd, uint64_t* bytes,
                                           aclOpExecutor** executor) {
  return plan_op("aclnnLayerNorm", bytes, executor, [&](Plan& plan) {
    const TensorView in = plan.input("input", x);
    const std::optional<TensorView> gain = plan.optional_input("weightOptional", weight);
    const std::optional<TensorView> shift = plan.optional_input("biasOptional", bias);
    const TensorView y = plan.output("out", out);
    const int64_t width = in.size(-1);
    require(plan.array(normalized_shape) == Dims{width}, kInvalidArgument, "normalizedShape must be the last axis");
    require(mean == nullptr && rstd == nullptr, kInvalidArgument, "the mock has no optional outputs");
    require_like("out", y, in);
    if (gain) require_weight("weightOptional", *gain, in);
    if (shift) require_weight("biasOptional", *shift, in);
    if (gain && shift) require_like("biasOptional", *shift, *gain);
    return [=] {
      Floats values = read(in);
      for (int64_t first = 0; first < in.element_count(); first += width) {
        const float centre = row_mean(&values[first], width, in.element_count() / width);
        for (int64_t i = 0; i < width; ++i) values[first + i] -= centre;
      }
      normalise(values, width, eps);
      if (gain) combine_rows(values, *gain, std::multiplies());
      if (shift) combine_rows(values, *shift, std::plus());
      write(y, values);
    };
  });
}

aclnnStatus aclnnSiluGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* bytes,
                                      aclOpExecutor** executor) {
  return plan_op("aclnnSilu", bytes, executor, [&](Plan& plan) { return activation(plan, self, out, true); });
}

aclnnStatus aclnnSigmoidGetWorkspaceSize(const aclTensor* self, aclTensor* out, uint64_t* bytes,
                                         aclOpExecutor** executor) {
  return plan_op("aclnnSigmoid", bytes, executor, [&](Plan& plan) { return activation(plan, self, out, false); });
}

FERRULE_MOCK_LAUNCH(aclnnRmsNorm)
FERRULE_MOCK_LAUNCH(aclnnLayerNorm)
FERRULE_MOCK_LAUNCH(aclnnSilu)
FERRULE_MOCK_LAUNCH(aclnnSigmoid)
