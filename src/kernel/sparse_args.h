// The arguments of the kernels that choose the keys of sparse attention, and that list them for a decode kernel.
#pragma once

#include "kernel/moe_args.h"
#include "kernel/paged_cache.h"

namespace ferrule {

/// Makes each token a sequence whose pages are single rows: its table lists the slots that are not negative. A page's
/// number is the row's offset in some unit, so the cache may have any strides.
struct SlotTableArgs {
  Rows table;        // A row for each token, in int32 or int64.
  int32_t* lengths;  // -1 if a slot is past the cache.
  Rows slots;
  int64_t slot_count;
  int64_t page_size;
  int64_t page_step;  // In that unit.
  int64_t row_step;

  FERRULE_INLINE int64_t slot(int64_t token, int64_t place) const {
    return Indices{slots.row(token), slots.dtype}[place];
  }

  FERRULE_INLINE void set(int64_t token, int place, int64_t slot) const {
    const int64_t page = page_step == page_size * row_step ? 0 : divide(slot, page_size);
    const int64_t entry = page * page_step + (slot - page * page_size) * row_step;
    if (table.dtype == DType::kInt32) {
      table.row<int32_t>(token)[place] = static_cast<int32_t>(entry);
    } else {
      table.row<int64_t>(token)[place] = entry;
    }
  }
};

/// DeepSeek's lightning indexer. A key's score is the sum over the heads of weight * relu(q . key).
struct IndexerArgs {
  /// Kernels keep a token's queries on the stack or in shared memory.
  static constexpr int kMaxHeads = 128;
  static constexpr int kMaxWidth = 256;
  /// What a GPU gives for an index out of range. No cache has this slot.
  static constexpr int32_t kBadSlot = INT32_MAX;

  Rows out;      // int32, with a row for each token.
  Rows q;        // A row for each token and head.
  Rows weights;  // A row for each token.
  PagedKeys keys;
  int64_t queries;  // Of a sequence.

  FERRULE_HOST_INLINE int heads() const { return static_cast<int>(weights.width); }
  FERRULE_INLINE int64_t sequence(int64_t token) const { return divide(token, queries); }

  /// The number of keys that a token sees. They need scores only if `out` has no room for them all.
  FERRULE_INLINE int visible(int64_t token) const {
    return static_cast<int>(
        max_of<int64_t>(keys.length(sequence(token)) - ((sequence(token) + 1) * queries - 1 - token), 0));
  }

  FERRULE_INLINE int32_t slot(int64_t token, int key) const {
    const int64_t page = keys.page(sequence(token), keys.column(key));
    return keys.exists(page) ? static_cast<int32_t>(key + (page - keys.column(key)) * keys.cache.page_size.value)
                             : kBadSlot;
  }

  /// The tokens whose scores are in the workspace together.
  int64_t batch() const {
    constexpr int64_t kScores = 16 << 20;
    return min_of(max_of<int64_t>(kScores / max_of(keys.capacity, 1), 1), out.count);
  }
  size_t scratch_bytes() const { return keys.capacity > out.width ? batch() * keys.capacity * sizeof(float) : 0; }
};

/// Radix select: finds the `rank_of` the last score that is kept, eight bits at a time.
struct RadixSelect {
  static constexpr int kDigits = 256;

  int left;  // The scores to keep among those that begin with `prefix`.
  uint32_t prefix = 0;
  int shift = 24;

  FERRULE_INLINE bool is_done() const { return shift < 0; }
  /// -1 if the rank does not begin with the prefix.
  FERRULE_INLINE int digit(uint32_t rank) const {
    return rank >> shift >> 8 == prefix ? static_cast<int>(rank >> shift & 0xff) : -1;
  }

  /// `above` scores have a larger digit.
  FERRULE_INLINE void take(int digit, int above) {
    left -= above;
    prefix = prefix << 8 | digit;
    shift -= 8;
  }
};

}  // namespace ferrule
