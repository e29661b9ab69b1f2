// The sizes of multi-head latent attention (MLA) that have tuned kernels: DeepSeek's 512 + 64 for decode, and 192 / 128
// for prefill.
#pragma once

#include <cmath>

#include "kernel/mla_args.h"
#include "kernel/sigmoid.h"

namespace ferrule::cuda {

inline constexpr int kLatent = 512;
inline constexpr int kCacheWidth = kLatent + 64;
inline constexpr int kKeyWidth = 192;
inline constexpr int kValueWidth = 128;

/// The wgmma kernels find a row's largest score before they scale it, which is right only for a positive scale.
inline bool has_positive_scale(const FlashArgs& args) { return std::isnormal(args.scale * kLog2E) && args.scale > 0; }

inline bool is_tuned(const FlashArgs& args, int key_width, int value_width) {
  return args.q.width == key_width && args.out.width == value_width && args.out.dtype != DType::kFloat32 &&
         args.q.aligned_to(16) && args.out.aligned_to(16);
}

inline bool is_tuned(const MlaDecodeArgs& args) {
  const bool is_plain = args.key_dtype() == args.q.dtype || args.key_dtype() == DType::kFloat8E4M3;
  return is_tuned(args, kCacheWidth, kLatent) && is_plain && args.keys.cache.aligned_to(16);
}

inline bool is_tuned(const MlaPrefillArgs& args) {
  return is_tuned(args, kKeyWidth, kValueWidth) && args.k.aligned_to(16) && args.v.aligned_to(16) && args.k.exists();
}

}  // namespace ferrule::cuda
