// With a given scale, these ops make no new one: the `_into` forms take None for it, and the others return it empty.
#include "ferrule/fp8.h"

#include <stdexcept>
#include <tuple>

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

/// The arguments that say how to scale.
struct Scaling {
  const MaybeTensor& given;
  int64_t per;
  int64_t group_size;
  double bound;
  const MaybeTensor& stored_bound;

  Fp8Options options() const {
    if (!given && per == static_cast<int64_t>(ScalePer::kGiven))
      throw std::invalid_argument("a given scale is missing");
    Fp8Options options{given ? ScalePer::kGiven : enum_of<ScalePer>(per), group_size, static_cast<float>(bound)};
    if (stored_bound) options.scale_ub = view(*stored_bound);
    return options;
  }

  TensorView scale(const MaybeTensor& made) const {
    if (given.has_value() == made.has_value())
      throw std::invalid_argument("exactly one of scale and new_scale must be None");
    return view(given ? *given : *made);
  }

  /// Runs before the arguments are checked, so bad ones must give some shape too.
  Dims new_shape(const Tensor& x) const {
    if (given) return {0};
    if (enum_of<ScalePer>(per) == ScalePer::kTensor) return {1};
    const bool by_group = enum_of<ScalePer>(per) == ScalePer::kGroup && group_size > 0;
    return with_last_size(x, by_group ? last_size(x) / group_size : 1);
  }

  /// Allocates the results, and calls `into(q, new_scale)`.
  template <class Into>
  std::tuple<Tensor, Tensor> make(const Tensor& x, const Into& into) const {
    const Tensor q = allocate(x, shape_of(x), ScalarType::Float8_e4m3fn);
    const Tensor made = allocate(x, new_shape(x), ScalarType::Float);
    into(q, given ? std::nullopt : MaybeTensor(made));
    return {q, made};
  }
};

void quantize_fp8_into(const Tensor& q, const MaybeTensor& made, const Tensor& x, const MaybeTensor& given, int64_t per,
                       int64_t group_size, double bound, const MaybeTensor& stored_bound) {
  const Scaling scaling{given, per, group_size, bound, stored_bound};
  const Scope scope("quantize_fp8", x);
  scope.finish(ferrule::quantize_fp8(scope.context(), view(q), scaling.scale(made), view(x), scaling.options()), q,
               made, x, given, per, group_size, bound, stored_bound);
}

std::tuple<Tensor, Tensor> quantize_fp8(const Tensor& x, const MaybeTensor& given, int64_t per, int64_t group_size,
                                        double bound, const MaybeTensor& stored_bound) {
  return Scaling{given, per, group_size, bound, stored_bound}.make(x, [&](const Tensor& q, const MaybeTensor& made) {
    quantize_fp8_into(q, made, x, given, per, group_size, bound, stored_bound);
  });
}

void rms_norm_fp8_into(const Tensor& q, const MaybeTensor& made, const Tensor& x, const MaybeTensor& gate,
                       const MaybeTensor& weight, double eps, double offset, const MaybeTensor& given, int64_t per,
                       int64_t group_size, double bound, const MaybeTensor& stored_bound) {
  const Scaling scaling{given, per, group_size, bound, stored_bound};
  const Scope scope("rms_norm_fp8", x);
  scope.finish(ferrule::rms_norm_fp8(scope.context(), view(q), scaling.scale(made), view(x), view(gate), view(weight),
                                     {static_cast<float>(eps), static_cast<float>(offset)}, scaling.options()),
               q, made, x, gate, weight, eps, offset, given, per, group_size, bound, stored_bound);
}

std::tuple<Tensor, Tensor> rms_norm_fp8(const Tensor& x, const MaybeTensor& gate, const MaybeTensor& weight, double eps,
                                        double offset, const MaybeTensor& given, int64_t per, int64_t group_size,
                                        double bound, const MaybeTensor& stored_bound) {
  return Scaling{given, per, group_size, bound, stored_bound}.make(x, [&](const Tensor& q, const MaybeTensor& made) {
    rms_norm_fp8_into(q, made, x, gate, weight, eps, offset, given, per, group_size, bound, stored_bound);
  });
}

void add_rms_norm_fp8_into(const Tensor& q, const MaybeTensor& made, const Tensor& x, const Tensor& residual,
                           const MaybeTensor& weight, double eps, double offset, const MaybeTensor& given, int64_t per,
                           int64_t group_size, double bound, const MaybeTensor& stored_bound) {
  const Scaling scaling{given, per, group_size, bound, stored_bound};
  const Scope scope("add_rms_norm_fp8_", x);
  scope.finish(
      ferrule::add_rms_norm_fp8_(scope.context(), view(q), scaling.scale(made), view(x), view(residual), view(weight),
                                 {static_cast<float>(eps), static_cast<float>(offset)}, scaling.options()),
      q, made, x, residual, weight, eps, offset, given, per, group_size, bound, stored_bound);
}

std::tuple<Tensor, Tensor> add_rms_norm_fp8_(const Tensor& x, const Tensor& residual, const MaybeTensor& weight,
                                             double eps, double offset, const MaybeTensor& given, int64_t per,
                                             int64_t group_size, double bound, const MaybeTensor& stored_bound) {
  return Scaling{given, per, group_size, bound, stored_bound}.make(x, [&](const Tensor& q, const MaybeTensor& made) {
    add_rms_norm_fp8_into(q, made, x, residual, weight, eps, offset, given, per, group_size, bound, stored_bound);
  });
}

void concat_quantize_fp8_into(const Tensor& q, const Tensor& q_nope, const Tensor& q_rope, const Tensor& scale) {
  const Scope scope("concat_quantize_fp8", q_nope);
  scope.finish(ferrule::concat_quantize_fp8(scope.context(), view(q), view(q_nope), view(q_rope), view(scale)), q,
               q_nope, q_rope, scale);
}

Tensor concat_quantize_fp8(const Tensor& q_nope, const Tensor& q_rope, const Tensor& scale) {
  Tensor q = allocate(q_nope, with_last_size(q_nope, last_size(q_nope) + last_size(q_rope)), ScalarType::Float8_e4m3fn);
  concat_quantize_fp8_into(q, q_nope, q_rope, scale);
  return q;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<quantize_fp8, quantize_fp8_into>(
      "quantize_fp8", "Tensor(a!) q, Tensor(b!)? new_scale",
      "Tensor x, Tensor? scale, int per, int group_size, float scale_ub, Tensor? stored_scale_ub");
  define_both<rms_norm_fp8, rms_norm_fp8_into>(
      "rms_norm_fp8", "Tensor(a!) q, Tensor(b!)? new_scale",
      "Tensor x, Tensor? gate, Tensor? weight, float eps, float weight_offset, Tensor? scale, int per, int group_size, "
      "float scale_ub, Tensor? stored_scale_ub");
  define<add_rms_norm_fp8_>(
      "add_rms_norm_fp8_(Tensor x, Tensor(c!) residual, Tensor? weight, float eps, float weight_offset, Tensor? scale, "
      "int per, int group_size, float scale_ub, Tensor? stored_scale_ub) -> (Tensor, Tensor)");
  define<add_rms_norm_fp8_into>(
      "add_rms_norm_fp8_into(Tensor(a!) q, Tensor(b!)? new_scale, Tensor x, Tensor(c!) residual, Tensor? weight, float "
      "eps, float weight_offset, Tensor? scale, int per, int group_size, float scale_ub, Tensor? stored_scale_ub) -> "
      "()");
  define_both<concat_quantize_fp8, concat_quantize_fp8_into>("concat_quantize_fp8", "Tensor(a!) q",
                                                             "Tensor q_nope, Tensor q_rope, Tensor scale");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
