#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "backends/reference/kernels.h"

namespace ferrule::reference {
namespace {

double activated(Activation activation, double gate) {
  return (activation == Activation::kSilu ? gate : 1) / (1 + std::exp(-gate));
}

double apply_activation(const GateArgs& args, double x) {
  const auto sigmoid = [](double value) { return activated(Activation::kSigmoid, value); };
  const double positive = x < 0 ? 0 : x;
  switch (args.activation) {
    case ActivationFn::kSilu:
      return x * sigmoid(args.alpha * x);
    case ActivationFn::kSigmoid:
      return sigmoid(x);
    case ActivationFn::kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case ActivationFn::kGeluTanh:
      return x * sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    case ActivationFn::kRelu:
      return positive;
    case ActivationFn::kRelu2:
      return positive * positive;
    case ActivationFn::kTanh:
      return std::tanh(x);
    case ActivationFn::kNone:
      break;
  }
  return x;
}

// The sum with the residual is stored on the way.
std::vector<double> normalised_row(const NormArgs& args, int64_t row) {
  const auto gate = [&](int64_t i, bool comes_last) {
    const bool applies = args.gate.exists() && args.norm_before_gate == comes_last;
    return applies ? activated(args.activation, element(args.gate, row, i)) : 1;
  };
  std::vector<double> values(args.x.width);
  double squares = 0;
  for (int64_t i = 0; i < args.x.width; ++i) {
    const bool adds = args.residual.exists();
    if (adds) set_element(args.total, row, i, element(args.x, row, i) + element(args.residual, row, i));
    values[i] = element(adds ? args.total : args.x, row, i) * gate(i, false);
    squares += values[i] * values[i];
  }
  const double inverse_rms = 1 / std::sqrt(squares / static_cast<double>(args.x.width) + args.eps);
  for (int64_t i = 0; i < args.x.width; ++i) {
    const float gain = args.weight.exists() ? args.weight_offset + static_cast<float>(element(args.weight, row, i)) : 1;
    values[i] *= inverse_rms * gain * gate(i, true);
  }
  return values;
}

void encode_row(const Rows& codes, const Fp8Scales& scales, int64_t row, const std::vector<float>& values) {
  for (int64_t first = 0; first < codes.width; first += scales.span) {
    float largest = 0;
    for (int64_t i = first; i < first + scales.span; ++i) largest = std::max(largest, finite_magnitude(values[i]));
    float& scale = scales.values.row<float>(row)[first / scales.span];
    if (scales.step == ScaleStep::kRaise) {
      scale = std::max(scale, scales.scale_for(largest));
      continue;
    }
    if (scales.step == ScaleStep::kWrite) scale = scales.scale_for(largest);
    for (int64_t i = first; i < first + scales.span; ++i) codes.row(row)[i] = fp8_code(values[i] / scale);
  }
}

}  // namespace

void run(const NormArgs& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.x.count; ++row) {
    const std::vector<double> values = normalised_row(args, row);
    for (int64_t i = 0; i < args.x.width; ++i) set_element(args.out, row, i, values[i]);
  }
}

void run(const LayerNormArgs& args, const Queue& /*queue*/) {
  const auto width = static_cast<double>(args.x.width);
  for (int64_t row = 0; row < args.x.count; ++row) {
    double sum = 0;
    for (int64_t i = 0; i < args.x.width; ++i) sum += element(args.x, row, i);
    const auto centred = [&](int64_t i) { return element(args.x, row, i) - sum / width; };
    double squares = 0;
    for (int64_t i = 0; i < args.x.width; ++i) squares += centred(i) * centred(i);
    const double deviation = std::sqrt(squares / width + args.eps);
    for (int64_t i = 0; i < args.x.width; ++i) {
      const float gain =
          args.weight_offset + (args.weight.exists() ? static_cast<float>(element(args.weight, row, i)) : 0);
      set_element(args.out, row, i,
                  centred(i) / deviation * gain + (args.bias.exists() ? element(args.bias, row, i) : 0));
    }
  }
}

void run(const GateArgs& args, const Queue& /*queue*/) {
  const double limit = args.limit;
  for (int64_t row = 0; row < args.out.count; ++row) {
    const uint8_t* addends = args.addend_row(row);
    for (int64_t i = 0; i < args.out.width; ++i) {
      double gate = element(args.gate, row, args.is_interleaved ? 2 * i : i);
      double factor = args.factor.exists() ? element(args.factor, row, args.is_interleaved ? 2 * i + 1 : i) : 1;
      if (args.clamps) {
        gate = std::min(gate, limit);
        factor = std::clamp(factor, -limit, limit) + args.factor_offset;
      }
      const double product = apply_activation(args, gate) * factor;
      set_element(args.out, row, i, addends != nullptr ? product + load_float(addends, args.addend.dtype, i) : product);
    }
  }
}

void run(const Fp8Args& args, const Queue& /*queue*/) {
  std::vector<float> values(args.codes.width);
  for (int64_t row = 0; row < args.codes.count; ++row) {
    for (int64_t i = 0; i < args.x.width; ++i) values[i] = element(args.x, row, i);
    for (int64_t i = 0; i < args.tail.width; ++i) values[args.x.width + i] = element(args.tail, row, i);
    encode_row(args.codes, args.scales, row, values);
  }
}

void run(const NormFp8Args& args, const Queue& /*queue*/) {
  for (int64_t row = 0; row < args.norm.x.count; ++row) {
    std::vector<float> values;
    for (const double value : normalised_row(args.norm, row)) {
      values.push_back(rounded_to(args.norm.x.dtype, static_cast<float>(value)));
    }
    encode_row(args.norm.out, args.scales, row, values);
  }
}

}  // namespace ferrule::reference
