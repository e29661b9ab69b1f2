#include "ferrule/mla.h"
#include "ops/paged_cache.h"
#include "ops/views.h"

namespace ferrule {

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
  check_cache(check, cache);
  check_sequences(check, sequences);
  check.output("out", out).floating("out", out).rank("out", out, 2);
  if (check) check.shape("out", out, {out.size(0), cache.pages.size(2)});
  if (!check) return check.error();

  Call call(context, "mla_gather_cache", out.device());
  if (out.element_count() == 0) return call.run_nothing();
  const PagedKeys keys = paged_keys(call, paged_cache(call, cache, call.input(cache.pages)), sequences);
  return call.run(GatherCacheArgs{call.output(out), keys, plan_first(call, keys, false)});
}

}  // namespace ferrule
