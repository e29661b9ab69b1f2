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

void attention_into(const Tensor& out, const Tensor& q, const Tensor& keys, const Tensor& values,
                    const MaybeTensor& lengths, const MaybeTensor& mask, std::optional<double> scale, bool causal,
                    std::optional<int64_t> window, std::optional<double> softcap) {
  const AttentionOptions options{scale, causal, window, softcap, view(mask)};
  const Scope scope("attention", q);
  scope.finish(
      ferrule::attention(scope.context(), view(out), view(q), {view(keys), view(values)}, view(lengths), options), out,
      q, keys, values, lengths, mask, scale, causal, window, softcap);
}

Tensor attention(const Tensor& q, const Tensor& keys, const Tensor& values, const MaybeTensor& lengths,
                 const MaybeTensor& mask, std::optional<double> scale, bool causal, std::optional<int64_t> window,
                 std::optional<double> softcap) {
  Tensor out = allocate(q, shape_of(q));
  attention_into(out, q, keys, values, lengths, mask, scale, causal, window, softcap);
  return out;
}

[[maybe_unused]] const bool kIsDefined = [] {
  define_both<rope, rope_into>("rope", "Tensor(a!) q_out, Tensor(b!) k_out",
                               "Tensor q, Tensor k, Tensor cos, Tensor sin, int pairs=0");
  define_both<rope_write_cache, rope_write_cache_into>("rope_write_cache", "Tensor(a!) out",
                                                       "Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor q, Tensor "
                                                       "k, Tensor v, Tensor cos, Tensor sin, Tensor slots");
  define_both<attention, attention_into>("attention", "Tensor(a!) out",
                                         "Tensor q, Tensor key_cache, Tensor value_cache, Tensor? seq_lens, Tensor? "
                                         "mask, float? scale, bool causal, int? window, float? softcap");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
