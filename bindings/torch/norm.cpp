#include "ferrule/norm.h"

#include <tuple>

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

NormOptions options(double eps, double weight_offset) {
  return {static_cast<float>(eps), static_cast<float>(weight_offset)};
}

void rms_norm_into(const Tensor& out, const Tensor& x, const MaybeTensor& weight, double eps, double offset) {
  const Scope scope("rms_norm", x);
  scope.finish(ferrule::rms_norm(scope.context(), view(out), view(x), view(weight), options(eps, offset)), out, x,
               weight, eps, offset);
}

Tensor rms_norm(const Tensor& x, const MaybeTensor& weight, double eps, double offset) {
  Tensor out = allocate(x, shape_of(x));
  rms_norm_into(out, x, weight, eps, offset);
  return out;
}

void add_rms_norm_into(const Tensor& out, const Tensor& total, const Tensor& x, const Tensor& residual,
                       const MaybeTensor& weight, double eps, double offset) {
  const Scope scope("add_rms_norm", x);
  scope.finish(ferrule::add_rms_norm(scope.context(), view(out), view(total), view(x), view(residual), view(weight),
                                     options(eps, offset)),
               out, total, x, residual, weight, eps, offset);
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual, const MaybeTensor& weight, double eps,
                                        double offset) {
  const Tensor out = allocate(x, shape_of(x));
  const Tensor total = allocate(x, shape_of(x));
  add_rms_norm_into(out, total, x, residual, weight, eps, offset);
  return {out, total};
}

void add_rms_norm_(const Tensor& x, const Tensor& residual, const MaybeTensor& weight, double eps, double offset) {
  const Scope scope("add_rms_norm_", x);
  scope.finish(ferrule::add_rms_norm_(scope.context(), view(x), view(residual), view(weight), options(eps, offset)), x,
               residual, weight, eps, offset);
}

void gated_rms_norm_into(const Tensor& out, const Tensor& x, const MaybeTensor& gate, const MaybeTensor& weight,
                         double eps, int64_t activation, bool norm_before_gate, std::optional<int64_t> group_size,
                         int64_t route) {
  const GatedNormOptions gating{static_cast<float>(eps), enum_of<Activation>(activation), norm_before_gate, group_size,
                                enum_of<Route>(route)};
  const Scope scope("gated_rms_norm", x);
  scope.finish(ferrule::gated_rms_norm(scope.context(), view(out), view(x), view(gate), view(weight), gating), out, x,
               gate, weight, eps, activation, norm_before_gate, group_size, route);
}

Tensor gated_rms_norm(const Tensor& x, const MaybeTensor& gate, const MaybeTensor& weight, double eps,
                      int64_t activation, bool norm_before_gate, std::optional<int64_t> group_size, int64_t route) {
  Tensor out = allocate(x, shape_of(x));
  gated_rms_norm_into(out, x, gate, weight, eps, activation, norm_before_gate, group_size, route);
  return out;
}

void layer_norm_into(const Tensor& out, const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                     double offset) {
  const Scope scope("layer_norm", x);
  scope.finish(ferrule::layer_norm(scope.context(), view(out), view(x), view(weight), view(bias),
                                   {static_cast<float>(eps), static_cast<float>(offset)}),
               out, x, weight, bias, eps, offset);
}

Tensor layer_norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, double eps, double offset) {
  Tensor out = allocate(x, shape_of(x));
  layer_norm_into(out, x, weight, bias, eps, offset);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<rms_norm, rms_norm_into>("rms_norm", "Tensor(a!) out",
                                       "Tensor x, Tensor? weight, float eps, float weight_offset");
  define_both<add_rms_norm, add_rms_norm_into>(
      "add_rms_norm", "Tensor(a!) out, Tensor(b!) total",
      "Tensor x, Tensor residual, Tensor? weight, float eps, float weight_offset");
  define<add_rms_norm_>(
      "add_rms_norm_(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps, float weight_offset) -> ()");
  define_both<gated_rms_norm, gated_rms_norm_into>("gated_rms_norm", "Tensor(a!) out",
                                                   "Tensor x, Tensor? gate, Tensor? weight, float eps, int activation, "
                                                   "bool norm_before_gate, int? group_size, int route");
  define_both<layer_norm, layer_norm_into>("layer_norm", "Tensor(a!) out",
                                           "Tensor x, Tensor? weight, Tensor? bias, float eps, float weight_offset");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
