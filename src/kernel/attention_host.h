// Grouped-query attention as the host's back ends see it, for dense and for paged caches.
#pragma once

#include "kernel/mla_host.h"

namespace ferrule {

struct HostAttention : AttentionArgs {
  const PagedHeads* paged = nullptr;
  float value_scale = 1;  // That of the keys is part of `scale`.

  static HostAttention checked(const AttentionArgs& args) {
    check_lengths(args);
    return {args};
  }

  static HostAttention checked(const PagedAttentionArgs& args) {
    check_indices(args.cache.keys, args.window + args.sequence_tokens - 1);
    HostAttention host{args, &args.cache, scale_or_one(args.cache.values.scale)};
    host.scale *= scale_or_one(args.cache.keys.cache.scale);
    return host;
  }
};

/// One key head of one sequence.
class CacheHead {
 public:
  struct Slot {
    const uint8_t* key;
    const uint8_t* value;
  };

  FERRULE_INLINE CacheHead(const HostAttention& args, int64_t token, int64_t key_head)
      : key_pitch(args.paged != nullptr ? args.paged->keys.cache.row_pitch : args.keys.pitches[0]),
        value_pitch(args.paged != nullptr ? args.paged->values.row_pitch : args.values.pitches[0]),
        paged_(args.paged),
        sequence_(token / args.sequence_tokens),
        head_(key_head) {
    if (paged_ == nullptr)
      first_ = {args.first_slot(args.keys, token, key_head), args.first_slot(args.values, token, key_head)};
  }

  FERRULE_INLINE Slot operator[](int index) const {
    if (paged_ == nullptr) return {first_.key + index * key_pitch, first_.value + index * value_pitch};
    const int64_t page = paged_->keys.page(sequence_, paged_->keys.column(index));
    return {paged_->key(page, head_, index), paged_->value(page, head_, index)};
  }

  /// The slots of keys in rising order. It looks up each page once.
  FERRULE_INLINE void find(Slot* slots, const int* keys, int count) const {
    for (int i = 0; i < count;) {
      const int first = keys[i];
      const Slot slot = (*this)[first];
      const int64_t end = paged_ == nullptr
                              ? INT64_MAX
                              : (paged_->keys.column(first) + int64_t{1}) * paged_->keys.cache.page_size.value;
      for (; i < count && keys[i] < end; ++i)
        slots[i] = {slot.key + (keys[i] - first) * key_pitch, slot.value + (keys[i] - first) * value_pitch};
    }
  }

  /// From slot to slot, within a page.
  const int64_t key_pitch;
  const int64_t value_pitch;

 private:
  const PagedHeads* paged_;
  int64_t sequence_;
  int64_t head_;
  Slot first_{};
};

}  // namespace ferrule
