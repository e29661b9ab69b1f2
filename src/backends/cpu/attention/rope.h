// Rotary position embedding (RoPE) of queries and keys, which can also write keys and values to the cache.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"
#include "kernel/host.h"

namespace ferrule::cpu {

template <class Simd, class T, class CosSinType>
FERRULE_INLINE void rotate_head(const RopeArgs& args, const RopeArgs::Head& head, const CosSinType* cos,
                                const CosSinType* sin) {
  const T* from = reinterpret_cast<const T*>(head.from);
  T* to = reinterpret_cast<T*>(head.to);
  const int64_t width = args.q.width;
  const int64_t half = head.rotated / 2;
  for_each_vector<Simd>(0, half, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
    const auto load = [&](const auto* values) FERRULE_INLINE_LAMBDA { return load_some<Simd>(values + i, lanes); };
    T parted[2][Simd::kLanes];
    for (int64_t k = 0; args.reads_adjacent && k < 2 * lanes; ++k) parted[k % 2][k / 2] = from[2 * i + k];
    const auto low = load_some<Simd>(args.reads_adjacent ? parted[0] : from + i, lanes);
    const auto high = load_some<Simd>(args.reads_adjacent ? parted[1] : from + half + i, lanes);
    store_some<Simd>(args.writes_adjacent ? parted[0] : to + i, lanes, Simd::fma(low, load(cos), -high * load(sin)));
    store_some<Simd>(args.writes_adjacent ? parted[1] : to + half + i, lanes,
                     Simd::fma(high, load(cos + half), low * load(sin + half)));
    for (int64_t k = 0; args.writes_adjacent && k < 2 * lanes; ++k) to[2 * i + k] = parted[k % 2][k / 2];
  });
  if (head.rotated < width) memmove(to + head.rotated, from + head.rotated, (width - head.rotated) * sizeof(T));
}

template <class Simd, class T>
void rotate_heads(const RopeArgs& args, int64_t first_token, int64_t end_token, int64_t first_head, int64_t end_head) {
  on_float_type(args.cos.dtype, [&]<class CosSinType>(CosSinType) {
    for (int64_t token = first_token; token < end_token; ++token) {
      for (int64_t index = first_head; index < end_head; ++index) {
        const RopeArgs::Head head = args.head(token, index);
        if (head.to == nullptr) continue;
        rotate_head<Simd, T>(args, head, args.cos.row<CosSinType>(token), args.sin.row<CosSinType>(token));
      }
    }
  });
}

template <class Simd, class T>
void rope(const RopeArgs& args, const Queue& queue) {
  check_slots(args);
  const int64_t heads = args.token_heads();
  parallel_for(queue, args.cos.count, 4 * heads * args.q.width,
               [&](int64_t begin, int64_t end) { rotate_heads<Simd, T>(args, begin, end, 0, heads); });
}

}  // namespace ferrule::cpu
