#pragma once

#include <immintrin.h>

#include <cstdint>

#include "base/inline.h"

namespace ferrule::cpu {

/// For its lifetime, configures the thread's AMX tiles for products with K = `depth`: 0 to 3 for sums, 4 and 5 for
/// tokens, and 6 and 7 for weights. Then it restores the previous configuration: ggml sets its own once for each
/// thread, and dies of an illegal instruction if that is gone.
class TileScope {
 public:
  FERRULE_INLINE explicit TileScope(uint8_t depth) {
    asm volatile("sttilecfg %0" : "=m"(previous_) : : "memory");
    const uint8_t words = depth / 4;
    load({.palette = 1,
          .row_bytes = {64, 64, 64, 64, depth, depth, 64, 64},
          .rows = {16, 16, 16, 16, 16, 16, words, words}});
  }

  FERRULE_INLINE ~TileScope() {
    if (previous_.palette == 0) {
      _tile_release();
    } else {
      load(previous_);
    }
  }

  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette = 0;  // 0 means that the thread uses no tiles.
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  /// Avoids the intrinsic, which tells GCC that only the first 8 bytes are read.
  static FERRULE_INLINE void load(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config) : "memory"); }

  Config previous_;
};

}  // namespace ferrule::cpu
