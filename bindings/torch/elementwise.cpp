#include "ferrule/elementwise.h"

#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void swiglu_into(const Tensor& out, const Tensor& gate, const Tensor& up) {
  const Scope scope("swiglu", gate);
  scope.finish(ferrule::swiglu(scope.context(), view(out), view(gate), view(up)), out, gate, up);
}

void geglu_into(const Tensor& out, const Tensor& gate, const Tensor& up) {
  const Scope scope("geglu", gate);
  scope.finish(ferrule::geglu(scope.context(), view(out), view(gate), view(up)), out, gate, up);
}

void sigmoid_glu_into(const Tensor& out, const Tensor& gate, const Tensor& up) {
  const Scope scope("sigmoid_glu", gate);
  scope.finish(ferrule::sigmoid_glu(scope.context(), view(out), view(gate), view(up)), out, gate, up);
}

template <auto kInto>
Tensor glu(const Tensor& gate, const Tensor& up) {
  Tensor out = allocate(gate, shape_of(gate));
  kInto(out, gate, up);
  return out;
}

void multiply_add_into(const Tensor& out, const Tensor& x, const MaybeTensor& factor, const MaybeTensor& addend) {
  const Scope scope("multiply_add", x);
  scope.finish(ferrule::multiply_add(scope.context(), view(out), view(x), view(factor), view(addend)), out, x, factor,
               addend);
}

Tensor multiply_add(const Tensor& x, const MaybeTensor& factor, const MaybeTensor& addend) {
  Tensor out = allocate(x, shape_of(x));
  multiply_add_into(out, x, factor, addend);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ferrule, library) {
  library.def("swiglu(Tensor gate, Tensor up) -> Tensor");
  library.def("swiglu_into(Tensor(a!) out, Tensor gate, Tensor up) -> ()");
  library.def("geglu(Tensor gate, Tensor up) -> Tensor");
  library.def("geglu_into(Tensor(a!) out, Tensor gate, Tensor up) -> ()");
  library.def("sigmoid_glu(Tensor gate, Tensor up) -> Tensor");
  library.def("sigmoid_glu_into(Tensor(a!) out, Tensor gate, Tensor up) -> ()");
  library.def("multiply_add(Tensor x, Tensor? factor, Tensor? addend) -> Tensor");
  library.def("multiply_add_into(Tensor(a!) out, Tensor x, Tensor? factor, Tensor? addend) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ferrule, CompositeExplicitAutograd, library) {
  library.impl("swiglu", TORCH_BOX(&glu<swiglu_into>));
  library.impl("swiglu_into", TORCH_BOX(&swiglu_into));
  library.impl("geglu", TORCH_BOX(&glu<geglu_into>));
  library.impl("geglu_into", TORCH_BOX(&geglu_into));
  library.impl("sigmoid_glu", TORCH_BOX(&glu<sigmoid_glu_into>));
  library.impl("sigmoid_glu_into", TORCH_BOX(&sigmoid_glu_into));
  library.impl("multiply_add", TORCH_BOX(&multiply_add));
  library.impl("multiply_add_into", TORCH_BOX(&multiply_add_into));
}

}  // namespace ferrule::pytorch
