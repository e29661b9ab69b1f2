// Which calls xmx2d_flash.h takes, and the shape of its work-groups (blocks) for them.
#pragma once

#include "backends/simt/mla/flash_tiles.h"
#include "backends/sycl/primitives/xmx2d.h"

namespace ferrule::intel {

struct Xmx2dFlashLayout {
  static constexpr int kChannels = 128;  // Of the results, in one sub-group (warp).

  int key_pitch = 0;  // Of their surfaces, or 0 if they make none.
  int value_pitch = 0;
  int query_pitch = 0;
  int splits = 0;  // The sub-groups that share a tile of 16 queries.
  int tiles = 0;   // 0 if the arguments do not fit.

  template <class Args>
  static Xmx2dFlashLayout of(const Args& args) {
    Xmx2dFlashLayout layout = pitches(args);
    const bool has_operands =
        args.out.dtype != DType::kFloat32 && args.q.dtype == args.out.dtype && args.key_dtype() == args.out.dtype;
    if (!has_operands || layout.key_pitch == 0 || layout.value_pitch == 0 || args.q.width % kLineValues != 0 ||
        args.out.width % kLineValues != 0 || !args.q.aligned_to(16) || !args.out.aligned_to(16))
      return {};
    layout.splits = ceil_div(static_cast<int>(args.out.width), kChannels);
    const int wanted = ceil_div(simt::FlashLayout::most_rows(args), kFragmentSide);
    layout.tiles = min_of(min_of(wanted, 8), 16 / layout.splits);
    return layout;
  }

 private:
  /// A load takes keys from one page. With small pages, most of each product would be zeros.
  static int pitch_of(const PagedCache& cache, int64_t head_pitch, int64_t width) {
    const bool fits = cache.page_size.value >= kFragmentSide && cache.aligned_to(Surface::kAlignment) &&
                      head_pitch % Surface::kAlignment == 0 && Surface::fits(2 * width, 1, cache.row_pitch);
    return fits ? static_cast<int>(cache.row_pitch) : 0;
  }

  static Xmx2dFlashLayout pitches(const MlaPrefillArgs& args) {
    return {Surface::token_pitch(args.k, args.heads), Surface::token_pitch(args.v, args.heads),
            Surface::token_pitch(args.q, args.heads)};
  }

  static Xmx2dFlashLayout pitches(const MlaDecodeArgs& args) {
    const int pitch = pitch_of(args.keys.cache, 0, args.q.width);
    return {pitch, pitch, args.q.levels == 1 ? Surface::token_pitch(args.q, 1) : 0};
  }

  /// With one token for each sequence, a block's queries are adjacent heads. Those of drafts have no one pitch.
  static Xmx2dFlashLayout pitches(const simt::PagedFlashArgs& args) {
    return {pitch_of(args.keys.cache, args.key_head_pitch, args.q.width),
            pitch_of(args.values, args.value_head_pitch, args.out.width),
            args.queries == 1 ? Surface::token_pitch(args.q, 1) : 0};
  }
};

}  // namespace ferrule::intel
