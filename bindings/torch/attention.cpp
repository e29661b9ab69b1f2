#include "ferrule/attention.h"

#include <tuple>

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void rope_into(const Tensor& q_out, const Tensor& k_out, const Tensor& q, const Tensor& k, const Tensor& cos,
               const Tensor& sin, int64_t pairs) {
  const Scope scope("rope", q);
  scope.finish(ferrule::rope(scope.context(), view(q_out), view(k_out), view(q), view(k),
                             {view(cos), view(sin), enum_of<RopePairs>(pairs)}),
               q_out, k_out, q, k, cos, sin, pairs);
}

std::tuple<Tensor, Tensor> rope(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, int64_t pairs) {
  const Tensor q_out = allocate(q, shape_of(q));
  const Tensor k_out = allocate(k, shape_of(k));
  rope_into(q_out, k_out, q, k, cos, sin, pairs);
  return {q_out, k_out};
}

void rope_write_cache_into(const Tensor& out, const Tensor& keys, const Tensor& values, const Tensor& q,
                           const Tensor& k, const Tensor& v, const Tensor& cos, const Tensor& sin,
                           const Tensor& slots) {
  const Scope scope("rope_write_cache", q);
  scope.finish(ferrule::rope_write_cache(scope.context(), view(out), view(q), view(k), view(v), {view(cos), view(sin)},
                                         {view(keys), view(values)}, view(slots)),
               out, keys, values, q, k, v, cos, sin, slots);
}

Tensor rope_write_cache(const Tensor& keys, const Tensor& values, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& cos, const Tensor& sin, const Tensor& slots) {
  Tensor out = allocate(q, shape_of(q));
  rope_write_cache_into(out, keys, values, q, k, v, cos, sin, slots);
  return out;
}

void rope_cos_sin_into(const Tensor& cos, const Tensor& sin, const Tensor& positions, const Tensor& inv_freq,
                       const MaybeTensor& axes, double scale) {
  const Scope scope("rope_cos_sin", positions);
  scope.finish(ferrule::rope_cos_sin(scope.context(), view(cos), view(sin), view(positions), view(inv_freq),
                                     {view(axes), static_cast<float>(scale)}),
               cos, sin, positions, inv_freq, axes, scale);
}

std::tuple<Tensor, Tensor> rope_cos_sin(const Tensor& positions, const Tensor& inv_freq, const MaybeTensor& axes,
                                        double scale, ScalarType dtype) {
  const Dims shape{positions.dim() >= 2 ? shape_of(positions)[-2] : 0, last_size(positions), 2 * last_size(inv_freq)};
  const Tensor cos = allocate(positions, shape, dtype);
  const Tensor sin = allocate(positions, shape, dtype);
  rope_cos_sin_into(cos, sin, positions, inv_freq, axes, scale);
  return {cos, sin};
}

void attention_into(const Tensor& out, const Tensor& q, const Tensor& keys, const Tensor& values,
                    const MaybeTensor& lengths, const MaybeTensor& mask, std::optional<double> scale, bool causal,
                    std::optional<int64_t> window, std::optional<double> softcap, const MaybeTensor& sinks) {
  const AttentionOptions options{scale, causal, window, softcap, view(mask), view(sinks)};
  const Scope scope("attention", q);
  scope.finish(
      ferrule::attention(scope.context(), view(out), view(q), {view(keys), view(values)}, view(lengths), options), out,
      q, keys, values, lengths, mask, scale, causal, window, softcap, sinks);
}

Tensor attention(const Tensor& q, const Tensor& keys, const Tensor& values, const MaybeTensor& lengths,
                 const MaybeTensor& mask, std::optional<double> scale, bool causal, std::optional<int64_t> window,
                 std::optional<double> softcap, const MaybeTensor& sinks) {
  Tensor out = allocate(q, shape_of(q));
  attention_into(out, q, keys, values, lengths, mask, scale, causal, window, softcap, sinks);
  return out;
}

void paged_write_cache(const Tensor& keys, const Tensor& values, const Tensor& k, const Tensor& v, const Tensor& slots,
                       const MaybeTensor& key_scale, const MaybeTensor& value_scale) {
  const Scope scope("paged_write_cache", k);
  scope.finish(
      ferrule::paged_write_cache(scope.context(), view(k), view(v),
                                 {{view(keys), view(key_scale)}, {view(values), view(value_scale)}}, view(slots)),
      keys, values, k, v, slots, key_scale, value_scale);
}

void paged_attention_into(const Tensor& out, const Tensor& q, const Tensor& keys, const Tensor& values,
                          const Tensor& table, const Tensor& lengths, std::optional<double> scale,
                          std::optional<int64_t> window, std::optional<double> softcap, const MaybeTensor& sinks,
                          const MaybeTensor& key_scale, const MaybeTensor& value_scale) {
  const PagedKeyValues cache{{view(keys), view(key_scale)}, {view(values), view(value_scale)}};
  const Scope scope("paged_attention", q);
  scope.finish(ferrule::paged_attention(scope.context(), view(out), view(q), cache, {view(table), view(lengths)},
                                        {scale, true, window, softcap, {}, view(sinks)}),
               out, q, keys, values, table, lengths, scale, window, softcap, sinks, key_scale, value_scale);
}

Tensor paged_attention(const Tensor& q, const Tensor& keys, const Tensor& values, const Tensor& table,
                       const Tensor& lengths, std::optional<double> scale, std::optional<int64_t> window,
                       std::optional<double> softcap, const MaybeTensor& sinks, const MaybeTensor& key_scale,
                       const MaybeTensor& value_scale) {
  Tensor out = allocate(q, shape_of(q));
  paged_attention_into(out, q, keys, values, table, lengths, scale, window, softcap, sinks, key_scale, value_scale);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<rope, rope_into>("rope", "Tensor(a!) q_out, Tensor(b!) k_out",
                               "Tensor q, Tensor k, Tensor cos, Tensor sin, int pairs=0");
  define_both<rope_write_cache, rope_write_cache_into>("rope_write_cache", "Tensor(a!) out",
                                                       "Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor q, Tensor "
                                                       "k, Tensor v, Tensor cos, Tensor sin, Tensor slots");
  define_both<rope_cos_sin, rope_cos_sin_into>("rope_cos_sin", "Tensor(a!) cos, Tensor(b!) sin",
                                               "Tensor positions, Tensor inv_freq, Tensor? axes, float scale",
                                               "ScalarType dtype");
  define_both<attention, attention_into>(
      "attention", "Tensor(a!) out",
      "Tensor q, Tensor key_cache, Tensor value_cache, Tensor? seq_lens, Tensor? "
      "mask, float? scale, bool causal, int? window, float? softcap, Tensor? sinks=None");
  define<paged_write_cache>(
      "paged_write_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor k, Tensor v, "
      "Tensor slots, Tensor? key_scale, Tensor? value_scale) -> ()");
  define_both<paged_attention, paged_attention_into>(
      "paged_attention", "Tensor(a!) out",
      "Tensor q, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, float? scale, int? window, "
      "float? softcap, Tensor? sinks, Tensor? key_scale, Tensor? value_scale");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
