#include "ferrule/mla.h"
#include "ops/paged_cache.h"
#include "ops/views.h"

namespace ferrule {

Status mla_indexer(const Context& context, const TensorView& slots, const TensorView& q, const TensorView& weights,
                   const CachePages& cache, const PagedSequences& sequences) {
  Check check("mla_indexer");
  check.floats("q", q, 4).floats("weights", weights).shape("weights", weights, without_width(q.shape()));
  check_cache(check, cache);
  check_sequences(check, sequences);
  check.output("out", slots).dtype("out", slots, {DType::kInt32}).rank("out", slots, 3);
  if (!check) return check.error();
  check.that(
      q.size(2) >= 1 && q.size(2) <= IndexerArgs::kMaxHeads && q.size(3) >= 1 && q.size(3) <= IndexerArgs::kMaxWidth,
      "q must have 1 to ", IndexerArgs::kMaxHeads, " heads of 1 to ", IndexerArgs::kMaxWidth, " values, got shape ",
      q.shape());
  check.shape("cache", cache.pages, with_width(cache.pages.shape(), q.size(3)));
  check.shape("block_table", sequences.block_table, {q.size(0), sequences.block_table.size(1)});
  check.shape("out", slots, with_width(weights.shape(), slots.size(2)));
  check.fewer("out", slots.size(2), PagedKeys::kMaxLength, "columns");
  if (check) check.fewer("cache", cache.pages.element_count() / q.size(3), IndexerArgs::kBadSlot, "slots");
  if (!check) return check.error();

  Call call(context, "mla_indexer", q.device());
  if (slots.element_count() == 0) return call.run_nothing();
  return call.run(IndexerArgs{call.output(slots), call.input(q), call.input(weights),
                              paged_keys(call, paged_cache(call, cache, call.input(cache.pages)), sequences),
                              q.size(1)});
}

}  // namespace ferrule
