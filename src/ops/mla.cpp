#include "ferrule/mla.h"

#include <cmath>
#include <numeric>

#include "ops/paged_cache.h"
#include "ops/views.h"

namespace ferrule {
namespace {

void check_result(Check& check, const Attended& result, DType dtype, const Dims& shape) {
  check.output("out[0]", result.out).dtype("out[0]", result.out, {dtype}).shape("out[0]", result.out, shape);
  check.output("out[1]", result.lse).dtype("out[1]", result.lse, {DType::kFloat32});
  check.shape("out[1]", result.lse, without_width(shape));
}

void check_width(Check& check, const char* name, int64_t width) {
  check.that(width >= 1 && width <= FlashArgs::kMaxWidth, name, " must have rows of 1 to ", FlashArgs::kMaxWidth,
             " values, got ", width);
}

/// For queries of this rank that attend to the cache as it is.
void check_absorbed(Check& check, const Attended& result, const TensorView& q, int rank,
                    const std::optional<TensorView>& q_scale, const LatentCache& cache, float scale) {
  check_scaled(check, "q", q, "q_scale", q_scale);
  check.rank("q", q, rank)
      .rank("out[0]", result.out, rank)
      .that(std::isfinite(scale), "scale must be finite, got ", scale);
  check_cache(check, cache);
  if (!check) return;
  const int64_t latent = result.out.size(-1);
  check_width(check, "q", q.size(-1));
  check.shape("cache", cache.pages, with_width(cache.pages.shape(), q.size(-1)));
  check.that(latent >= 1 && latent <= q.size(-1), "latent_dim must be from 1 to q's ", q.size(-1), " channels, got ",
             latent);
  check_result(check, result, q_scale ? DType::kBFloat16 : q.dtype(), with_width(q.shape(), latent));
}

/// Runs the kernel first that makes each token a sequence of its own slots.
PagedKeys keys_at(Call& call, const PagedCache& cache, const TensorView& slots) {
  const int64_t tokens = slots.size(0);
  const int64_t page_size = cache.page_size.value;
  const int64_t unit = (cache.page_pitch | cache.row_pitch) == 0 ? 16 : std::gcd(cache.page_pitch, cache.row_pitch);
  const int64_t page_step = cache.page_pitch / unit;
  const int64_t row_step = cache.row_pitch / unit;
  const int64_t pages = cache.pages == 0 ? 0 : (cache.pages - 1) * page_step + (page_size - 1) * row_step + 1;
  const SlotTableArgs args{call.temporary(pages > INT32_MAX ? DType::kInt64 : DType::kInt32, tokens, slots.size(1)),
                           call.temporary(DType::kInt32, 1, tokens).row<int32_t>(0),
                           call.input(slots),
                           cache.slots(),
                           page_size,
                           page_step,
                           row_step};
  call.run_first(args);
  return {{cache.data, pages, unit, 0, Divisor::of(1), cache.width, cache.dtype, cache.scale},
          args.table,
          {args.lengths, DType::kInt32},
          tokens,
          static_cast<int>(slots.size(1)),
          true};
}

FlashArgs flash_args(Call& call, const Attended& result, const TensorView& q, float scale) {
  return {call.output(result.out), call.output(as_column(result.lse)), call.input(q), scale,
          static_cast<int>(q.size(-2))};
}

}  // namespace

Status mla_plan(const Context& context, const TensorView& plan, const TensorView& lengths) {
  Check check("mla_plan");
  check.indices("seq_lens", lengths).rank("seq_lens", lengths, 1);
  if (check)
    check.output("out", plan).dtype("out", plan, {DType::kInt64}).shape("out", plan, {mla_plan_size(lengths.size(0))});
  if (!check) return check.error();

  Call call(context, "mla_plan", lengths.device());
  return call.run(PlanArgs{call.output(plan).row<int64_t>(0), call.indices(lengths), lengths.size(0), true});
}

Status mla_decode(const Context& context, const Attended& result, const TensorView& q, const LatentCache& cache,
                  const PagedSequences& sequences, float scale, const MlaDecodeOptions& options) {
  Check check("mla_decode");
  check_absorbed(check, result, q, 4, options.q_scale, cache, scale);
  check_sequences(check, sequences);
  if (!check) return check.error();
  check.fewer("q", q.size(1) * q.size(2), PagedKeys::kMaxLength, "tokens times heads");
  check.shape("block_table", sequences.block_table, {q.size(0), sequences.block_table.size(1)});
  if (const auto& plan = options.plan)
    check.tensor("plan", *plan).dtype("plan", *plan, {DType::kInt64}).shape("plan", *plan, {mla_plan_size(q.size(0))});
  if (!check) return check.error();

  Call call(context, "mla_decode", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  const PagedKeys keys = paged_keys(call, paged_cache(call, cache, call.input(cache.pages)), sequences);
  const int64_t* plan =
      options.plan ? static_cast<const int64_t*>(call.contiguous_input(*options.plan)) : plan_first(call, keys, true);
  return call.run(MlaDecodeArgs{flash_args(call, result, q, scale), keys, scale_of(call, options.q_scale), plan,
                                static_cast<int>(q.size(1))});
}

Status mla_sparse(const Context& context, const Attended& result, const TensorView& q, const LatentCache& cache,
                  const TensorView& slots, float scale, const std::optional<TensorView>& q_scale) {
  Check check("mla_sparse");
  check_absorbed(check, result, q, 3, q_scale, cache, scale);
  check.indices("slots", slots).rank("slots", slots, 2);
  if (!check) return check.error();
  check.shape("slots", slots, {q.size(0), slots.size(1)});
  check.fewer("slots", slots.size(1), PagedKeys::kMaxLength, "columns")
      .fewer("q", q.size(1), PagedKeys::kMaxLength, "heads");
  if (!check) return check.error();

  Call call(context, "mla_sparse", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  const PagedKeys keys = keys_at(call, paged_cache(call, cache, call.input(cache.pages)), slots);
  const int64_t* plan = plan_first(call, keys, true);
  return call.run(MlaDecodeArgs{flash_args(call, result, q, scale), keys, scale_of(call, q_scale), plan, 1});
}

Status mla_prefill(const Context& context, const Attended& result, const TensorView& q, const TensorView& k,
                   const TensorView& v, const TensorView& q_starts, const TensorView& k_starts, float scale,
                   bool causal) {
  Check check("mla_prefill");
  check.floats("q", q, 3).tensor("k", k).rank("k", k, 3).tensor("v", v).rank("v", v, 3);
  check.indices("cu_seqlens_q", q_starts).rank("cu_seqlens_q", q_starts, 1);
  check.that(q_starts.element_count() > 0, "cu_seqlens_q must have at least one element, got none");
  check.indices("cu_seqlens_k", k_starts).shape("cu_seqlens_k", k_starts, q_starts.shape());
  check.that(std::isfinite(scale), "scale must be finite, got ", scale);
  if (!check) return check.error();
  check.dtype("k", k, {q.dtype()}).shape("k", k, {k.size(0), q.size(1), q.size(2)});
  check.dtype("v", v, {q.dtype()}).shape("v", v, {k.size(0), q.size(1), v.size(2)});
  check_width(check, "q", q.size(2));
  check_width(check, "v", v.size(2));
  check.fewer("q", q.size(0), PagedKeys::kMaxLength, "tokens");
  check.fewer("q", q.size(1), PagedKeys::kMaxLength, "heads");
  check.fewer("k", k.size(0), PagedKeys::kMaxLength, "tokens");
  check_result(check, result, q.dtype(), with_width(q.shape(), v.size(2)));
  if (!check) return check.error();

  Call call(context, "mla_prefill", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  const auto runs = [&](const TensorView& starts, const TensorView& tokens) {
    return TokenRuns{call.indices(starts), starts.size(0) - 1, static_cast<int>(tokens.size(0))};
  };
  return call.run(MlaPrefillArgs{flash_args(call, result, q, scale), call.input(k), call.input(v), runs(q_starts, q),
                                 runs(k_starts, k), causal});
}

Status merge_attention(const Context& context, const Attended& result, const Attended& a, const Attended& b) {
  Check check("merge_attention");
  check.floats("out_a", a.out).has_rows("out_a", a.out);
  if (!check) return check.error();
  check.tensor("lse_a", a.lse)
      .dtype("lse_a", a.lse, {DType::kFloat32})
      .shape("lse_a", a.lse, without_width(a.out.shape()));
  check.tensor("out_b", b.out).like("out_b", b.out, a.out).tensor("lse_b", b.lse).like("lse_b", b.lse, a.lse);
  check_result(check, result, a.out.dtype(), a.out.shape());
  if (!check) return check.error();

  Call call(context, "merge_attention", a.out.device());
  if (a.lse.element_count() == 0) return call.run_nothing();
  const auto part = [&](const Attended& each) {
    return MergeArgs::Part{call.input(each.out), call.input(as_column(each.lse))};
  };
  return call.run(MergeArgs{{call.output(result.out), call.output(as_column(result.lse))}, {part(a), part(b)}});
}

}  // namespace ferrule
