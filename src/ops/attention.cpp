#include "ferrule/attention.h"

#include <cmath>

#include "ops/key_values.h"
#include "ops/paged_cache.h"
#include "ops/views.h"

namespace ferrule {
namespace {

void check_options(Check& check, const AttentionOptions& options) {
  const float scale = options.scale.value_or(1);
  const float softcap = options.softcap.value_or(1);
  check.that(std::isfinite(scale), "scale must be finite, got ", scale);
  check.that(softcap > 0 && std::isnormal(softcap), "softcap must be finite and above 0, got ", softcap);
  check.that(options.window.value_or(1) > 0, "window must be at least 1, got ", options.window.value_or(1));
  check.that(options.causal || !options.window, "causal must be true with a window, got false");
}

void check_heads(Check& check, const TensorView& out, const TensorView& q, int64_t key_heads,
                 const AttentionOptions& options) {
  check.that(q.size(2) == 0 || (key_heads > 0 && q.size(2) % key_heads == 0), "key_cache must have a divisor of q's ",
             q.size(2), " heads, got ", key_heads);
  check.that(q.size(3) <= AttentionArgs::kMaxHeadSize, "q must have heads of at most ", AttentionArgs::kMaxHeadSize,
             " values, got ", q.size(3));
  if (const auto& sinks = options.sinks) check.floats("sinks", *sinks).shape("sinks", *sinks, {q.size(2)});
  check.output("out", out).like("out", out, q);
}

/// Without the cache, the lengths and the mask.
AttentionArgs attention_args(Call& call, const TensorView& out, const TensorView& q, int64_t key_heads,
                             int64_t capacity, const AttentionOptions& options) {
  return {call.output(out),
          call.input(q),
          {},
          {},
          {},
          {},
          q.size(0) * q.size(1),
          q.size(1),
          key_heads,
          q.size(2) / key_heads,
          static_cast<int>(capacity),
          static_cast<int>(min_of<int64_t>(options.window.value_or(INT64_MAX), AttentionArgs::kMaxCapacity)),
          options.causal,
          options.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(q.size(3))))),
          options.softcap.value_or(0),
          call.optional_input(options.sinks)};
}

void check_caches(Check& check, const PagedKeyValues& cache, int64_t head_size) {
  check_cache(check, cache.keys, 4, "key_cache", "key_scale");
  check.shape("key_cache", cache.keys.pages, with_width(cache.keys.pages.shape(), head_size));
  check.tensor("value_cache", cache.values.pages).like("value_cache", cache.values.pages, cache.keys.pages);
  check_cache(check, cache.values, 4, "value_cache", "value_scale");
}

int64_t head_pitch(const CachePages& cache, const Rows& rows) { return cache.pages.size(2) > 1 ? rows.pitches[0] : 0; }

}  // namespace

Status attention(const Context& context, const TensorView& out, const TensorView& q, const KeyValues& cache,
                 const std::optional<TensorView>& lengths, const AttentionOptions& options) {
  Check check("attention");
  check.floats("q", q, 4);
  check_cache(check, cache, q);
  check_options(check, options);
  if (!check) return check.error();
  const int64_t capacity = cache.keys.size(2);
  const Dims mask_shape{q.size(0), q.size(1), capacity};
  check_heads(check, out, q, cache.keys.size(1), options);
  check.that(capacity <= AttentionArgs::kMaxCapacity, "key_cache must have at most ", AttentionArgs::kMaxCapacity,
             " slots, got ", capacity);
  if (lengths) check.indices("seq_lens", *lengths).shape("seq_lens", *lengths, {q.size(0)});
  if (const auto& mask = options.mask) {
    check.tensor("mask", *mask).dtype("mask", *mask, {DType::kBool}).broadcasts("mask", *mask, mask_shape);
  }
  if (!check) return check.error();

  Call call(context, "attention", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  AttentionArgs args = attention_args(call, out, q, cache.keys.size(1), capacity, options);
  args.keys = call.input(cache.keys);
  args.values = call.input(cache.values);
  if (options.mask) args.mask = call.input(broadcast(*options.mask, mask_shape));
  if (lengths) args.lengths = call.indices(*lengths);
  return call.run(args);
}

Status paged_attention(const Context& context, const TensorView& out, const TensorView& q, const PagedKeyValues& cache,
                       const PagedSequences& sequences, const AttentionOptions& options) {
  Check check("paged_attention");
  if (!check.floats("q", q, 4)) return check.error();
  check_caches(check, cache, q.size(3));
  check_sequences(check, sequences);
  check.that(options.causal && !options.mask, "the attention must be causal, with no mask");
  check_options(check, options);
  if (!check) return check.error();
  check_heads(check, out, q, cache.keys.pages.size(2), options);
  check.shape("block_table", sequences.block_table, {q.size(0), sequences.block_table.size(1)});
  const int64_t rows = q.element_count() / max_of<int64_t>(q.size(3), 1);
  check.fewer("q", rows, PagedKeys::kMaxLength, "tokens times heads");
  if (!check) return check.error();

  Call call(context, "paged_attention", q.device());
  if (q.element_count() == 0) return call.run_nothing();
  const Rows keys = call.input(cache.keys.pages);
  const Rows values = call.input(cache.values.pages);
  const PagedHeads heads{paged_keys(call, paged_cache(call, cache.keys, keys), sequences),
                         paged_cache(call, cache.values, values), head_pitch(cache.keys, keys),
                         head_pitch(cache.values, values)};
  AttentionArgs args = attention_args(call, out, q, cache.keys.pages.size(2), heads.keys.capacity, options);
  args.keys = args.values = Rows::dense(nullptr, cache.keys.pages.dtype(), 0, q.size(3));
  args.lengths = heads.keys.lengths;
  const auto most_keys = static_cast<int>(min_of<int64_t>(args.window + q.size(1) - 1, PagedKeys::kMaxLength));
  const int64_t* plan = plan_first(call, heads.keys, true, most_keys);
  return call.run(PagedAttentionArgs{args, heads, plan, call.temporary(DType::kFloat32, rows, 1)});
}

Status paged_write_cache(const Context& context, const TensorView& k, const TensorView& v, const PagedKeyValues& cache,
                         const TensorView& slots) {
  Check check("paged_write_cache");
  if (!check.floats("k", k, 3).tensor("v", v).like("v", v, k)) return check.error();
  check_caches(check, cache, k.size(2));
  if (!check) return check.error();
  check.output("key_cache", cache.keys.pages).output("value_cache", cache.values.pages);
  check.shape("k", k, {k.size(0), cache.keys.pages.size(2), k.size(2)});
  check.indices("slots", slots).shape("slots", slots, {k.size(0)});
  if (!check) return check.error();

  Call call(context, "paged_write_cache", k.device());
  if (k.element_count() == 0) return call.run_nothing();
  const Indices places = call.indices(slots);
  const auto writing = [&](const TensorView& heads, const CachePages& pages) {
    const Rows rows = call.updated(pages.pages);
    return WriteCacheArgs{paged_cache(call, pages, rows),
                          call.input(heads),
                          Rows::dense(nullptr, k.dtype(), 0, 0),
                          places,
                          k.size(0),
                          k.size(1),
                          head_pitch(pages, rows)};
  };
  call.run_first(writing(k, cache.keys));
  return call.run(writing(v, cache.values));
}

}  // namespace ferrule
