#include "ferrule/deltanet.h"

#include "base/text.h"
#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void causal_conv1d_into(const Tensor& out, const Tensor& state, const Tensor& x, const MaybeTensor& second,
                        const MaybeTensor& third, const Tensor& weight, const MaybeTensor& bias,
                        std::optional<int64_t> activation, const Tensor& starts, const MaybeTensor& slots,
                        int64_t pad_slot, const MaybeTensor& has_state, const MaybeTensor& accepted) {
  const Scope scope("causal_conv1d", x);
  std::array<TensorView, 3> parts{view(x)};
  size_t count = 1;
  if (second) parts[count++] = view(*second);
  if (third) parts[count++] = view(*third);
  const ConvOptions options{view(bias), activation ? std::optional(enum_of<Activation>(*activation)) : std::nullopt};
  scope.finish(
      ferrule::causal_conv1d(scope.context(), view(out), std::span(parts.data(), count), view(weight), view(state),
                             {view(starts), view(slots), pad_slot, view(has_state), view(accepted)}, options),
      out, state, x, second, third, weight, bias, activation, starts, slots, pad_slot, has_state, accepted);
}

Tensor causal_conv1d(const Tensor& state, const Tensor& x, const MaybeTensor& second, const MaybeTensor& third,
                     const Tensor& weight, const MaybeTensor& bias, std::optional<int64_t> activation,
                     const Tensor& starts, const MaybeTensor& slots, int64_t pad_slot, const MaybeTensor& has_state,
                     const MaybeTensor& accepted) {
  const auto length = [](const Tensor& tensor) { return tensor.dim() > 0 ? tensor.size(0) : 0; };
  Tensor out = allocate(x, {length(x), length(weight)});
  causal_conv1d_into(out, state, x, second, third, weight, bias, activation, starts, slots, pad_slot, has_state,
                     accepted);
  return out;
}

void gated_delta_rule_into(const Tensor& out, const Tensor& state, const Tensor& q, const Tensor& k, const Tensor& v,
                           const Tensor& g, const Tensor& beta, const MaybeTensor& a_log, const MaybeTensor& dt_bias,
                           std::optional<double> scale, bool l2norm, const Tensor& starts, const MaybeTensor& slots,
                           int64_t pad_slot, const MaybeTensor& has_state, const MaybeTensor& accepted) {
  const Scope scope("gated_delta_rule", q);
  const DeltaRuleOptions options{scale ? std::optional(static_cast<float>(*scale)) : std::nullopt, l2norm, view(a_log),
                                 view(dt_bias)};
  scope.finish(ferrule::gated_delta_rule(
                   scope.context(), view(out), {view(q), view(k), view(v), view(g), view(beta)}, view(state),
                   {view(starts), view(slots), pad_slot, view(has_state), view(accepted)}, options),
               out, state, q, k, v, g, beta, a_log, dt_bias, scale, l2norm, starts, slots, pad_slot, has_state,
               accepted);
}

Tensor gated_delta_rule(const Tensor& state, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                        const Tensor& beta, const MaybeTensor& a_log, const MaybeTensor& dt_bias,
                        std::optional<double> scale, bool l2norm, const Tensor& starts, const MaybeTensor& slots,
                        int64_t pad_slot, const MaybeTensor& has_state, const MaybeTensor& accepted) {
  Tensor out = allocate(v, shape_of(v));
  gated_delta_rule_into(out, state, q, k, v, g, beta, a_log, dt_bias, scale, l2norm, starts, slots, pad_slot, has_state,
                        accepted);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<causal_conv1d, causal_conv1d_into>(
      "causal_conv1d", "Tensor(a!) out",
      "Tensor(b!) state, Tensor x, Tensor? second, Tensor? third, Tensor weight, Tensor? bias, int? activation, Tensor "
      "cu_seqlens, Tensor? slots, int pad_slot, Tensor? has_initial_state, Tensor? num_accepted");
  define_both<gated_delta_rule, gated_delta_rule_into>(
      "gated_delta_rule", "Tensor(a!) out",
      "Tensor(b!) state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? a_log, Tensor? dt_bias, float? "
      "scale, bool l2norm, Tensor cu_seqlens, Tensor? slots, int pad_slot, Tensor? has_initial_state, Tensor? "
      "num_accepted");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
