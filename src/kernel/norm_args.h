// The arguments of the norm and FP8 kernels. Rows that do not exist leave their step out.
#pragma once

#include "base/float16.h"
#include "base/float8.h"
#include "ferrule/activation.h"
#include "kernel/rows.h"

namespace ferrule {

/// A norm by groups has a row for each group.
struct NormArgs {
  Rows out;
  Rows x;
  Rows weight;  // Has a row for each row of x; most are the same one.
  float weight_offset = 0;
  float eps = 0;
  Activation activation = Activation::kSilu;
  bool norm_before_gate = true;
  Rows gate = {};  // Never together with `residual`.
  Rows residual = {};
  Rows total = {};
};

enum class NormForm : uint8_t { kPlain, kAdd, kGateLast, kGateFirst };

/// Returns `visit.template operator()<T, kForm>()` for the norm's dtype and form. FP8 norms never gate first.
template <bool kMayGateFirst = true, class Visit>
auto visit_norm(const NormArgs& args, const Visit& visit) {
  return visit_float_type(args.x.dtype, [&]<class T>(T) {
    if constexpr (kMayGateFirst) {
      if (!args.norm_before_gate) return visit.template operator()<T, NormForm::kGateFirst>();
    }
    if (args.gate.exists()) return visit.template operator()<T, NormForm::kGateLast>();
    if (args.residual.exists()) return visit.template operator()<T, NormForm::kAdd>();
    return visit.template operator()<T, NormForm::kPlain>();
  });
}

/// The mean is taken twice: the mean of x minus the first one is that one's rounding error, which matters in a row
/// whose mean is far larger than its deviation. This is the corrected two-pass algorithm.
struct LayerNormArgs {
  Rows out;
  Rows x;
  Rows weight;  // This and the bias repeat one row.
  Rows bias;
  float weight_offset;
  float eps;
};

enum class ScaleStep : uint8_t {
  kRead,   // Codes are made with the scales that are there.
  kWrite,  // Each span gets its own scale, and then its codes.
  kRaise,  // The one scale is raised to what these values need. No codes are made.
};

struct Fp8Scales {
  Rows values;   // Has a row for each row of codes; with one scale in all, they are the same one.
  int64_t span;  // The codes that share a scale.
  ScaleStep step;
  DType bound_dtype;
  float bound;               // `scale_ub`, unless it is in memory.
  const void* stored_bound;  // Or null.

  FERRULE_INLINE float upper_bound() const {
    return stored_bound != nullptr ? load_float(stored_bound, bound_dtype, 0) : bound;
  }

  FERRULE_INLINE float scale_for(float largest) const {
    return max_of(min_of(largest, upper_bound()) / kLargestFp8, kLeastFp8Scale);
  }
};

/// Each row of `codes` encodes a row of x, and then one of `tail`.
struct Fp8Args {
  Rows codes;
  Rows x;
  Fp8Scales scales;
  Rows tail = {};
};

/// `norm.out` takes the codes of the norm's result, as rounded to x's dtype.
struct NormFp8Args {
  NormArgs norm;
  Fp8Scales scales;
};

}  // namespace ferrule
