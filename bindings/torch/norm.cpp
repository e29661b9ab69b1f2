#include "ferrule/norm.h"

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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ferrule, library) {
  library.def("rms_norm(Tensor x, Tensor? weight, float eps, float weight_offset) -> Tensor");
  library.def("rms_norm_into(Tensor(a!) out, Tensor x, Tensor? weight, float eps, float weight_offset) -> ()");
  library.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float weight_offset) -> (Tensor, Tensor)");
  library.def(
      "add_rms_norm_into(Tensor(a!) out, Tensor(b!) total, Tensor x, Tensor residual, Tensor? weight, float eps, "
      "float weight_offset) -> ()");
  library.def("add_rms_norm_(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps, float weight_offset) -> ()");
  const std::string gated =
      "Tensor x, Tensor? gate, Tensor? weight, float eps, int activation, bool norm_before_gate, int? group_size, int "
      "route)";
  library.def(("gated_rms_norm(" + gated + " -> Tensor").c_str());
  library.def(("gated_rms_norm_into(Tensor(a!) out, " + gated + " -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(ferrule, CompositeExplicitAutograd, library) {
  library.impl("rms_norm", TORCH_BOX(&rms_norm));
  library.impl("rms_norm_into", TORCH_BOX(&rms_norm_into));
  library.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  library.impl("add_rms_norm_into", TORCH_BOX(&add_rms_norm_into));
  library.impl("add_rms_norm_", TORCH_BOX(&add_rms_norm_));
  library.impl("gated_rms_norm", TORCH_BOX(&gated_rms_norm));
  library.impl("gated_rms_norm_into", TORCH_BOX(&gated_rms_norm_into));
}

}  // namespace ferrule::pytorch
