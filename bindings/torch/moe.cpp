#include "ferrule/moe.h"

#include <stdexcept>
#include <tuple>

#include "base/text.h"
#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void moe_route_into(const Tensor& weights, const Tensor& ids, const Tensor& logits, bool normalize, bool sigmoid,
                    const MaybeTensor& bias, int64_t groups, int64_t top_groups, double scale) {
  const RouteOptions options{normalize, sigmoid, view(bias), groups, top_groups, static_cast<float>(scale)};
  const Scope scope("moe_route", logits);
  scope.finish(ferrule::moe_route(scope.context(), view(weights), view(ids), view(logits), options), weights, ids,
               logits, normalize, sigmoid, bias, groups, top_groups, scale);
}

std::tuple<Tensor, Tensor> moe_route(const Tensor& logits, int64_t top_k, bool normalize, bool sigmoid,
                                     const MaybeTensor& bias, int64_t groups, int64_t top_groups, double scale) {
  if (top_k < 1 || top_k > last_size(logits)) {
    throw std::invalid_argument(
        text("moe_route: top_k must be from 1 to the ", last_size(logits), " experts, got ", top_k));
  }
  const Tensor weights = allocate(logits, with_last_size(logits, top_k));
  const Tensor ids = allocate(logits, shape_of(weights), ScalarType::Long);
  moe_route_into(weights, ids, logits, normalize, sigmoid, bias, groups, top_groups, scale);
  return {weights, ids};
}

void moe_combine_into(const Tensor& out, const Tensor& results, const Tensor& weights) {
  const Scope scope("moe_combine", results);
  scope.finish(ferrule::moe_combine(scope.context(), view(out), view(results), view(weights)), out, results, weights);
}

Tensor moe_combine(const Tensor& results, const Tensor& weights) {
  Tensor out = allocate(results, with_last_size(weights, last_size(results)));
  moe_combine_into(out, results, weights);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define<moe_route>(
      "moe_route(Tensor logits, int top_k, bool normalize, bool sigmoid=False, Tensor? bias=None, int groups=1, int "
      "top_groups=1, float scale=1.) -> (Tensor, Tensor)");
  define<moe_route_into>(
      "moe_route_into(Tensor(a!) weights, Tensor(b!) ids, Tensor logits, bool normalize, bool sigmoid=False, Tensor? "
      "bias=None, int groups=1, int top_groups=1, float scale=1.) -> ()");
  define_both<moe_combine, moe_combine_into>("moe_combine", "Tensor(a!) out", "Tensor results, Tensor weights");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
