#include "ops/paged_cache.h"

#include "ferrule/mla.h"

namespace ferrule {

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

void check_cache(Check& check, const CachePages& cache, int rank, const char* name, const char* scale_name) {
  check_scaled(check, name, cache.pages, scale_name, cache.scale);
  check.rank(name, cache.pages, rank);
  if (!check) return;
  check.that(cache.pages.size(1) <= PagedKeys::kMaxLength && cache.pages.size(-1) <= PagedKeys::kMaxLength, name,
             " must have pages and rows of at most ", PagedKeys::kMaxLength, ", got shape ", cache.pages.shape());
}

void check_sequences(Check& check, const PagedSequences& sequences) {
  check.indices("block_table", sequences.block_table).rank("block_table", sequences.block_table, 2);
  if (check)
    check.indices("seq_lens", sequences.lengths).shape("seq_lens", sequences.lengths, {sequences.block_table.size(0)});
}

const float* scale_of(Call& call, const std::optional<TensorView>& scale) {
  return scale ? static_cast<const float*>(call.contiguous_input(*scale)) : nullptr;
}

PagedCache paged_cache(Call& call, const CachePages& cache, const Rows& rows) {
  const int64_t page_size = max_of<int64_t>(cache.pages.size(1), 1);
  const int64_t heads = cache.pages.rank() == 4 ? max_of<int64_t>(cache.pages.size(2), 1) : 1;
  const int64_t pages = rows.count / page_size / heads;
  return {rows.data,
          pages,
          pages > 1 ? rows.row(page_size * heads) - rows.data : 0,
          page_size > 1 ? rows.row(heads) - rows.data : 0,
          Divisor::of(page_size),
          static_cast<int>(cache.pages.size(-1)),
          cache.pages.dtype(),
          scale_of(call, cache.scale)};
}

PagedKeys paged_keys(Call& call, const PagedCache& cache, const PagedSequences& sequences) {
  const int64_t columns = cache.pages == 0 ? 0 : min_of<int64_t>(sequences.block_table.size(1), PagedKeys::kMaxLength);
  return {cache, call.input(sequences.block_table), call.indices(sequences.lengths), sequences.lengths.size(0),
          static_cast<int>(min_of<int64_t>(columns * cache.page_size.value, PagedKeys::kMaxLength))};
}

const int64_t* plan_first(Call& call, const PagedKeys& keys, bool in_tiles, int most_keys) {
  auto* plan = call.temporary(DType::kInt64, 1, mla_plan_size(keys.sequences)).row<int64_t>(0);
  call.run_first(PlanArgs{plan, keys.lengths, keys.sequences, in_tiles, most_keys});
  return plan;
}

}  // namespace ferrule
