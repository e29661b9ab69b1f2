// NEON with the dot product of Armv8.2. What it leaves to `Portable` compiles to single NEON instructions there.
#pragma once

#include <arm_neon.h>

#include "backends/cpu/simd/portable.h"
#include "backends/cpu/simd/quad_dot.h"

namespace ferrule::cpu {

struct Neon : Portable {
  using Dot = QuadDot<Neon, false>;
  static constexpr int kTileTokens = 4;

  using Portable::load;
  static FERRULE_INLINE Floats load(const Half* values) { return vcvt_f32_f16(load_unaligned<float16x4_t>(values)); }
  static FERRULE_INLINE Floats load(const BFloat16* values) {
    return bit_cast<Floats>(vshll_n_u16(load_unaligned<uint16x4_t>(values), 16));
  }

  using Portable::store;
  static FERRULE_INLINE void store(Half* to, Floats values) { store_unaligned(to, vcvt_f16_f32(values)); }

  using Portable::pack;
  static FERRULE_INLINE Words pack(Half /*type*/, Floats first, Floats second) {
    return bit_cast<Words>(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
  }

  static FERRULE_INLINE void store_bytes(uint8_t* to, Words words) {
    const uint16x4_t shorts = vmovn_u32(words);
    store_unaligned(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0));
  }

  static FERRULE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static FERRULE_INLINE Floats clamp(Floats values, Floats least, Floats most) {
    return vminq_f32(most, vmaxq_f32(least, values));
  }

  template <bool kSigned>
  static FERRULE_INLINE Floats widen_bytes(const void* bytes) {
    const uint8x8_t packed = vcreate_u8(load_unaligned<uint32_t>(bytes));
    const int16x8_t shorts = kSigned ? vmovl_s8(vreinterpret_s8_u8(packed)) : vreinterpretq_s16_u16(vmovl_u8(packed));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
  }

  static FERRULE_INLINE Ints store_rounded(int8_t* to, Floats values) {
    const Ints rounded = vcvtnq_s32_f32(values);
    store_bytes(reinterpret_cast<uint8_t*>(to), bit_cast<Words>(rounded));
    return rounded;
  }

  static FERRULE_INLINE Words pick_bytes(Words table, Words picks) {
    return bit_cast<Words>(vqtbl1q_u8(bit_cast<uint8x16_t>(table), bit_cast<uint8x16_t>(picks)));
  }

  static FERRULE_INLINE Floats low_half(Words words) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words))); }

  static FERRULE_INLINE Array<Words, 4> transpose(const uint8_t* const* rows, int64_t at) {
    const uint32x4x2_t even = vzipq_u32(load_unaligned<Words>(rows[0] + at), load_unaligned<Words>(rows[2] + at));
    const uint32x4x2_t odd = vzipq_u32(load_unaligned<Words>(rows[1] + at), load_unaligned<Words>(rows[3] + at));
    return {vzip1q_u32(even.val[0], odd.val[0]), vzip2q_u32(even.val[0], odd.val[0]),
            vzip1q_u32(even.val[1], odd.val[1]), vzip2q_u32(even.val[1], odd.val[1])};
  }

  static FERRULE_INLINE Words add_quads(Words sum, Words weights, Words token) {
    return bit_cast<Words>(vdotq_s32(bit_cast<Ints>(sum), bit_cast<int8x16_t>(weights), bit_cast<int8x16_t>(token)));
  }
};

}  // namespace ferrule::cpu
