#include "ferrule/mla.h"

#include <stdexcept>
#include <tuple>

#include "base/text.h"
#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

Pair allocate_results(const Tensor& q, int64_t width, ScalarType dtype) {
  const Dims shape = with_last_size(q, width);
  return {allocate(q, shape, dtype),
          allocate(q, Dims(std::span(shape.begin(), std::max(shape.size() - 1, 0))), ScalarType::Float)};
}

Pair allocate_latents(const char* op, const Tensor& q, int64_t latent, const MaybeTensor& q_scale) {
  if (latent < 1 || latent > last_size(q))
    throw std::invalid_argument(
        text(op, ": latent_dim must be from 1 to q's ", last_size(q), " channels, got ", latent));
  return allocate_results(q, latent, q_scale ? ScalarType::BFloat16 : q.scalar_type());
}

void mla_write_cache(const Tensor& cache, const Tensor& latent, const Tensor& k_rope, const Tensor& slots,
                     const MaybeTensor& scale) {
  const Scope scope("mla_write_cache", latent);
  scope.finish(
      ferrule::mla_write_cache(scope.context(), view(latent), view(k_rope), {view(cache), view(scale)}, view(slots)),
      cache, latent, k_rope, slots, scale);
}

void mla_gather_cache_into(const Tensor& out, const Tensor& cache, const Tensor& table, const Tensor& lengths,
                           const MaybeTensor& scale) {
  const Scope scope("mla_gather_cache", cache);
  scope.finish(
      ferrule::mla_gather_cache(scope.context(), view(out), {view(cache), view(scale)}, {view(table), view(lengths)}),
      out, cache, table, lengths, scale);
}

Tensor mla_gather_cache(const Tensor& cache, const Tensor& table, const Tensor& lengths, const MaybeTensor& scale,
                        int64_t total, ScalarType dtype) {
  if (total < 0) throw std::invalid_argument(text("mla_gather_cache: total must be at least 0, got ", total));
  Tensor out = allocate(cache, {total, last_size(cache)}, dtype);
  mla_gather_cache_into(out, cache, table, lengths, scale);
  return out;
}

void mla_plan_into(const Tensor& out, const Tensor& lengths) {
  const Scope scope("mla_plan", lengths);
  scope.finish(ferrule::mla_plan(scope.context(), view(out), view(lengths)), out, lengths);
}

Tensor mla_plan(const Tensor& lengths) {
  Tensor out = allocate(lengths, {mla_plan_size(last_size(lengths))}, ScalarType::Long);
  mla_plan_into(out, lengths);
  return out;
}

void mla_decode_into(const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& cache, const Tensor& table,
                     const Tensor& lengths, double scale, const MaybeTensor& cache_scale, const MaybeTensor& q_scale,
                     const MaybeTensor& plan) {
  const Scope scope("mla_decode", q);
  scope.finish(
      ferrule::mla_decode(scope.context(), {view(out), view(lse)}, view(q), {view(cache), view(cache_scale)},
                          {view(table), view(lengths)}, static_cast<float>(scale), {view(q_scale), view(plan)}),
      out, lse, q, cache, table, lengths, scale, cache_scale, q_scale);
}

Pair mla_decode(const Tensor& q, const Tensor& cache, const Tensor& table, const Tensor& lengths, double scale,
                const MaybeTensor& cache_scale, const MaybeTensor& q_scale, const MaybeTensor& plan, int64_t latent) {
  const auto [out, lse] = allocate_latents("mla_decode", q, latent, q_scale);
  mla_decode_into(out, lse, q, cache, table, lengths, scale, cache_scale, q_scale, plan);
  return {out, lse};
}

void mla_sparse_into(const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& cache, const Tensor& slots,
                     double scale, const MaybeTensor& cache_scale, const MaybeTensor& q_scale) {
  const Scope scope("mla_sparse", q);
  scope.finish(ferrule::mla_sparse(scope.context(), {view(out), view(lse)}, view(q), {view(cache), view(cache_scale)},
                                   view(slots), static_cast<float>(scale), view(q_scale)),
               out, lse, q, cache, slots, scale, cache_scale, q_scale);
}

Pair mla_sparse(const Tensor& q, const Tensor& cache, const Tensor& slots, double scale, const MaybeTensor& cache_scale,
                const MaybeTensor& q_scale, int64_t latent) {
  const auto [out, lse] = allocate_latents("mla_sparse", q, latent, q_scale);
  mla_sparse_into(out, lse, q, cache, slots, scale, cache_scale, q_scale);
  return {out, lse};
}

void mla_indexer_into(const Tensor& out, const Tensor& q, const Tensor& weights, const Tensor& cache,
                      const Tensor& table, const Tensor& lengths, const MaybeTensor& scale) {
  const Scope scope("mla_indexer", q);
  scope.finish(ferrule::mla_indexer(scope.context(), view(out), view(q), view(weights), {view(cache), view(scale)},
                                    {view(table), view(lengths)}),
               out, q, weights, cache, table, lengths, scale);
}

Tensor mla_indexer(const Tensor& q, const Tensor& weights, const Tensor& cache, const Tensor& table,
                   const Tensor& lengths, const MaybeTensor& scale, int64_t top_k) {
  if (top_k < 0) throw std::invalid_argument(text("mla_indexer: top_k must be at least 0, got ", top_k));
  Tensor out = allocate(q, with_last_size(weights, top_k), ScalarType::Int);
  mla_indexer_into(out, q, weights, cache, table, lengths, scale);
  return out;
}

void mla_prefill_into(const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& q_starts, const Tensor& k_starts, double scale, bool causal) {
  const Scope scope("mla_prefill", q);
  scope.finish(ferrule::mla_prefill(scope.context(), {view(out), view(lse)}, view(q), view(k), view(v), view(q_starts),
                                    view(k_starts), static_cast<float>(scale), causal),
               out, lse, q, k, v, q_starts, k_starts, scale, causal);
}

Pair mla_prefill(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& q_starts, const Tensor& k_starts,
                 double scale, bool causal) {
  const auto [out, lse] = allocate_results(q, last_size(v), q.scalar_type());
  mla_prefill_into(out, lse, q, k, v, q_starts, k_starts, scale, causal);
  return {out, lse};
}

void merge_attention_into(const Tensor& out, const Tensor& lse, const Tensor& out_a, const Tensor& lse_a,
                          const Tensor& out_b, const Tensor& lse_b) {
  const Scope scope("merge_attention", out_a);
  scope.finish(ferrule::merge_attention(scope.context(), {view(out), view(lse)}, {view(out_a), view(lse_a)},
                                        {view(out_b), view(lse_b)}),
               out, lse, out_a, lse_a, out_b, lse_b);
}

Pair merge_attention(const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b, const Tensor& lse_b) {
  const auto [out, lse] = allocate_results(out_a, last_size(out_a), out_a.scalar_type());
  merge_attention_into(out, lse, out_a, lse_a, out_b, lse_b);
  return {out, lse};
}

[[maybe_unused]] const bool kIsDefined = [] {
  define<mla_write_cache>(
      "mla_write_cache(Tensor(a!) cache, Tensor latent, Tensor k_rope, Tensor slots, Tensor? cache_scale) -> ()");
  define_both<mla_gather_cache, mla_gather_cache_into>(
      "mla_gather_cache", "Tensor(a!) out", "Tensor cache, Tensor block_table, Tensor seq_lens, Tensor? cache_scale",
      "SymInt total, ScalarType dtype");
  define_both<mla_plan, mla_plan_into>("mla_plan", "Tensor(a!) out", "Tensor seq_lens");
  define_both<mla_decode, mla_decode_into>("mla_decode", "Tensor(a!) out, Tensor(b!) lse",
                                           "Tensor q, Tensor cache, Tensor block_table, Tensor seq_lens, float scale, "
                                           "Tensor? cache_scale, Tensor? q_scale, Tensor? plan",
                                           "int latent_dim");
  define_both<mla_sparse, mla_sparse_into>(
      "mla_sparse", "Tensor(a!) out, Tensor(b!) lse",
      "Tensor q, Tensor cache, Tensor slots, float scale, Tensor? cache_scale, Tensor? q_scale", "int latent_dim");
  define_both<mla_indexer, mla_indexer_into>(
      "mla_indexer", "Tensor(a!) out",
      "Tensor q, Tensor weights, Tensor cache, Tensor block_table, Tensor seq_lens, Tensor? cache_scale",
      "SymInt top_k");
  define_both<mla_prefill, mla_prefill_into>(
      "mla_prefill", "Tensor(a!) out, Tensor(b!) lse",
      "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, float scale, bool causal");
  define_both<merge_attention, merge_attention_into>("merge_attention", "Tensor(a!) out, Tensor(b!) lse",
                                                     "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
