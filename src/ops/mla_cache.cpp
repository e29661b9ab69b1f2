#include "ops/mla_cache.h"

#include "ops/views.h"

namespace ferrule {
namespace {

void check_cache(Check& check, const LatentCache& cache) {
  check_scaled(check, "cache", cache.pages, "cache_scale", cache.scale);
  check.rank("cache", cache.pages, 3);
  if (!check) return;
  check.that(cache.pages.size(1) <= PagedKeys::kMaxLength && cache.pages.size(2) <= PagedKeys::kMaxLength,
             "cache must have pages and rows of at most ", PagedKeys::kMaxLength, ", got shape ", cache.pages.shape());
}

PagedCache paged_cache(Call& call, const LatentCache& cache, const Rows& rows) {
  const int64_t page_size = max_of<int64_t>(cache.pages.size(1), 1);
  const int64_t pages = rows.count / page_size;
  return {rows.data,
          pages,
          pages > 1 ? rows.row(page_size) - rows.data : 0,
          page_size > 1 ? rows.pitches[0] : 0,
          Divisor::of(page_size),
          static_cast<int>(cache.pages.size(2)),
          cache.pages.dtype(),
          scale_of(call, cache.scale)};
}

}  // namespace

void check_scaled(Check& check, const char* name, const TensorView& codes, const char* scale_name,
                  const std::optional<TensorView>& scale) {
  using enum DType;
  check.tensor(name, codes).dtype(name, codes, {kFloat32, kFloat16, kBFloat16, kFloat8E4M3});
  check.that(scale.has_value() == (codes.dtype() == kFloat8E4M3), scale_name, scale ? " must be None" : " is needed",
             ", since ", name, " is ", codes.dtype());
  if (!scale) return;
  check.tensor(scale_name, *scale).dtype(scale_name, *scale, {kFloat32});
  check.that(scale->element_count() == 1, scale_name, " must have one element, got shape ", scale->shape());
}

void check_sequences(Check& check, const LatentCache& cache, const PagedSequences& sequences) {
  check_cache(check, cache);
  check.indices("block_table", sequences.block_table).rank("block_table", sequences.block_table, 2);
  if (check)
    check.indices("seq_lens", sequences.lengths).shape("seq_lens", sequences.lengths, {sequences.block_table.size(0)});
}

const float* scale_of(Call& call, const std::optional<TensorView>& scale) {
  return scale ? static_cast<const float*>(call.contiguous_input(*scale)) : nullptr;
}

PagedKeys paged_keys(Call& call, const LatentCache& cache, const PagedSequences& sequences) {
  const PagedCache pages = paged_cache(call, cache, call.input(cache.pages));
  const int64_t columns = pages.pages == 0 ? 0 : min_of<int64_t>(sequences.block_table.size(1), PagedKeys::kMaxLength);
  return {pages, call.input(sequences.block_table), call.indices(sequences.lengths), sequences.lengths.size(0),
          static_cast<int>(min_of<int64_t>(columns * pages.page_size.value, PagedKeys::kMaxLength))};
}

const int64_t* plan_first(Call& call, const PagedKeys& keys, bool in_tiles) {
  auto* plan = call.temporary(DType::kInt64, 1, mla_plan_size(keys.sequences)).row<int64_t>(0);
  call.run_first(PlanArgs{plan, keys.lengths, keys.sequences, in_tiles});
  return plan;
}

Status mla_write_cache(const Context& context, const TensorView& latent, const TensorView& k_rope,
                       const LatentCache& cache, const TensorView& slots) {
  Check check("mla_write_cache");
  check.floats("latent", latent, 2);
  check.floats("k_rope", k_rope, 2);
  check_cache(check, cache);
  if (!check) return check.error();
  const int64_t tokens = latent.size(0);
  check.shape("k_rope", k_rope, {tokens, k_rope.size(1)}).indices("slots", slots).shape("slots", slots, {tokens});
  check.output("cache", cache.pages)
      .shape("cache", cache.pages, with_width(cache.pages.shape(), latent.size(1) + k_rope.size(1)));
  if (!check) return check.error();

  Call call(context, "mla_write_cache", latent.device());
  if (tokens == 0 || cache.pages.size(2) == 0) return call.run_nothing();
  return call.run(WriteCacheArgs{paged_cache(call, cache, call.updated(cache.pages)), call.input(latent),
                                 call.input(k_rope), call.indices(slots), tokens});
}

Status mla_gather_cache(const Context& context, const TensorView& out, const LatentCache& cache,
                        const PagedSequences& sequences) {
  Check check("mla_gather_cache");
  check_sequences(check, cache, sequences);
  check.output("out", out).floating("out", out).rank("out", out, 2);
  if (check) check.shape("out", out, {out.size(0), cache.pages.size(2)});
  if (!check) return check.error();

  Call call(context, "mla_gather_cache", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  const PagedKeys keys = paged_keys(call, cache, sequences);
  return call.run(GatherCacheArgs{call.output(out), keys, plan_first(call, keys, false)});
}

}  // namespace ferrule
