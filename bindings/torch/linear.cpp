#include "ferrule/linear.h"

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void linear_into(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  const Scope scope("linear", x);
  scope.finish(ferrule::linear(scope.context(), view(out), view(x), view(weight), view(bias)), out, x, weight, bias);
}

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  Tensor out = allocate(x, with_last_size(x, weight.dim() == 2 ? weight.size(0) : 0));
  linear_into(out, x, weight, bias);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<linear, linear_into>("linear", "Tensor(a!) out", "Tensor x, Tensor weight, Tensor? bias");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
