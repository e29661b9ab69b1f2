// What the cases of the norms and of their FP8 forms share.
#pragma once

#include "conformance/fixture.h"
#include "ferrule/norm.h"

namespace ferrule::conformance {

// Below, at and above a vector, a sub-group's row, a work-group's row, and what registers hold.
inline constexpr int64_t kWidths[] = {1,   3,   7,    8,    9,    31,   64,   128,   136,   255,   256,  512,
                                      520, 769, 1152, 2048, 4096, 5120, 8200, 16384, 16392, 32768, 40001};

/// Each run of `width` values over its root mean square.
inline Values normalised(Values x, int64_t width, double eps) {
  for (size_t first = 0; first < x.size(); first += width) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += x[first + i] * x[first + i];
    const double rms = std::sqrt(squares / static_cast<double>(width) + eps);
    for (int64_t i = 0; i < width; ++i) x[first + i] /= rms;
  }
  return x;
}

/// Within the contract's error.
inline void expect_norm(const Tensor& out, const Values& expected) {
  const DType dtype = out.view().dtype();
  expect_within(out.values(), expected, [&](size_t i) {
    return dtype == DType::kFloat32 ? 1e-5 * std::abs(expected[i]) : ulp(expected[i], dtype);
  });
}

inline Tensor norm_of(Fixture& fixture, const TensorView& x, const std::optional<TensorView>& weight,
                      const NormOptions& options = {}, Layout layout = Layout::kDense) {
  Tensor out = fixture.output(x.dtype(), x.shape(), layout);
  fixture.run([&](const Context& context) { return rms_norm(context, out, x, weight, options); });
  return out;
}

inline Tensor gated_norm_of(Fixture& fixture, const TensorView& x, const std::optional<TensorView>& gate,
                            const std::optional<TensorView>& weight, const GatedNormOptions& options = {},
                            Layout layout = Layout::kDense) {
  Tensor out = fixture.output(x.dtype(), x.shape(), layout);
  fixture.run([&](const Context& context) { return gated_rms_norm(context, out, x, gate, weight, options); });
  return out;
}

/// The last op ran as one kernel that reads each byte once, with no workspace.
inline void expect_fast_path(const Fixture& fixture) {
  const std::string& kernel = fixture.kernel();
  expect(kernel.find(" + ") == std::string::npos, "it ran as ", kernel);
  if (fixture.device().type == DeviceType::kNpu) return;  // aclnn's ops always need workspace.
  expect(kernel.find("streaming") == std::string::npos && fixture.workspace_used() == 0,
         "it left the fast path: ", kernel);
}

}  // namespace ferrule::conformance
