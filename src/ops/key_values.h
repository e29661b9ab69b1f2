// A dense cache of keys and values as an argument.
#pragma once

#include "ferrule/attention.h"
#include "ops/check.h"

namespace ferrule {

inline void check_cache(Check& check, const KeyValues& cache, const TensorView& q) {
  check.floats("key_cache", cache.keys, 4);
  if (!check) return;
  check.dtype("key_cache", cache.keys, {q.dtype()});
  check.shape("key_cache", cache.keys, {q.size(0), cache.keys.size(1), cache.keys.size(2), q.size(3)});
  check.tensor("value_cache", cache.values).like("value_cache", cache.values, cache.keys);
}

}  // namespace ferrule
