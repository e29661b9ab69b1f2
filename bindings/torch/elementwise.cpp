#include "ferrule/elementwise.h"

#include "bindings/torch/define.h"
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

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<glu<swiglu_into>, swiglu_into>("swiglu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<glu<geglu_into>, geglu_into>("geglu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<glu<sigmoid_glu_into>, sigmoid_glu_into>("sigmoid_glu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<multiply_add, multiply_add_into>("multiply_add", "Tensor(a!) out",
                                               "Tensor x, Tensor? factor, Tensor? addend");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
