#include "ferrule/elementwise.h"

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void activation_into(const Tensor& out, const Tensor& x, int64_t kind) {
  const Scope scope("activation", x);
  scope.finish(ferrule::activation(scope.context(), view(out), view(x), enum_of<Activation>(kind)), out, x, kind);
}

Tensor activation(const Tensor& x, int64_t kind) {
  Tensor out = allocate(x, shape_of(x));
  activation_into(out, x, kind);
  return out;
}

void glu_into(const Tensor& out, const Tensor& gate, const Tensor& up, int64_t kind, double alpha,
              std::optional<double> limit, double up_offset) {
  const GluOptions options{enum_of<Activation>(kind), static_cast<float>(alpha), limit, static_cast<float>(up_offset)};
  const Scope scope("glu", gate);
  scope.finish(ferrule::glu(scope.context(), view(out), view(gate), view(up), options), out, gate, up, kind, alpha,
               limit, up_offset);
}

Tensor glu(const Tensor& gate, const Tensor& up, int64_t kind, double alpha, std::optional<double> limit,
           double up_offset) {
  Tensor out = allocate(gate, shape_of(gate));
  glu_into(out, gate, up, kind, alpha, limit, up_offset);
  return out;
}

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
Tensor fixed_glu(const Tensor& gate, const Tensor& up) {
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
  define_both<activation, activation_into>("activation", "Tensor(a!) out", "Tensor x, int kind");
  define_both<glu, glu_into>("glu", "Tensor(a!) out",
                             "Tensor gate, Tensor up, int kind, float alpha, float? limit, float up_offset");
  define_both<fixed_glu<swiglu_into>, swiglu_into>("swiglu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<fixed_glu<geglu_into>, geglu_into>("geglu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<fixed_glu<sigmoid_glu_into>, sigmoid_glu_into>("sigmoid_glu", "Tensor(a!) out", "Tensor gate, Tensor up");
  define_both<multiply_add, multiply_add_into>("multiply_add", "Tensor(a!) out",
                                               "Tensor x, Tensor? factor, Tensor? addend");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
