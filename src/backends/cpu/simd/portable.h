// 16-byte vectors in whatever instructions the compiler's baseline has.
#pragma once

#include "backends/cpu/simd/pair_dot.h"

namespace ferrule::cpu {

struct Portable : Vectors<4> {
  using Dot = PairDot<Portable>;
  static constexpr int kTileTokens = 2;

  static FERRULE_INLINE Floats load(const float* values) { return load_unaligned<Floats>(values); }
  static FERRULE_INLINE Floats load(const Half* values) { return low_half(widen(values)); }
  static FERRULE_INLINE Floats load(const BFloat16* values) { return bit_cast<Floats>(widen(values) << 16); }

  static FERRULE_INLINE void store(float* to, Floats values) { store_unaligned(to, values); }
  static FERRULE_INLINE void store(Half* to, Floats values) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = to_half(values[lane]);
  }
  static FERRULE_INLINE void store(BFloat16* to, Floats values) {
    store_unaligned(to, __builtin_convertvector(bfloat16_bits<Portable>(values), NarrowShorts));
  }

  static FERRULE_INLINE Words pack(Half /*type*/, Floats first, Floats second) {
    Half halves[2 * kLanes];
    store(halves, first);
    store(halves + kLanes, second);
    return load_unaligned<Words>(halves);
  }
  static FERRULE_INLINE Words pack(BFloat16 /*type*/, Floats first, Floats second) {
    const auto a = bit_cast<Shorts>(first);
    const auto b = bit_cast<Shorts>(second);
    return bit_cast<Words>(round_upper_halves<Shorts>(__builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15),
                                                      __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14)));
  }

  static FERRULE_INLINE void stream(void* to, Words words) { store_unaligned(to, words); }
  static FERRULE_INLINE void end_streams() {}

  static FERRULE_INLINE void store_bytes(uint8_t* to, Words words) {
    store_unaligned(to, __builtin_convertvector(words, VectorOf<uint8_t, kLanes>::Type));
  }

  static FERRULE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  static FERRULE_INLINE Floats clamp(Floats values, Floats least, Floats most) {
    return values < least ? least : (values > most ? most : values);
  }

  template <bool kSigned>
  static FERRULE_INLINE Floats widen_bytes(const void* bytes) {
    using Bytes = typename VectorOf<std::conditional_t<kSigned, int8_t, uint8_t>, kLanes>::Type;
    return to_floats(__builtin_convertvector(load_unaligned<Bytes>(bytes), Ints));
  }

  static FERRULE_INLINE Ints store_rounded(int8_t* to, Floats values) {
    const auto rounded = bit_cast<Ints>(bit_cast<Words>(values + kRoundingBias) - bit_cast<uint32_t>(kRoundingBias));
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(rounded[lane]);
    return rounded;
  }

  static FERRULE_INLINE Words load_bytes(const uint8_t* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
  static FERRULE_INLINE Words pick_bytes(Words table, Words picks) {
    const auto choices = bit_cast<Array<uint8_t, 16>>(table);
    auto bytes = bit_cast<Array<uint8_t, 16>>(picks);
    FERRULE_NO_UNROLL
    for (uint8_t& byte : bytes.items) byte = choices[byte];
    return bit_cast<Words>(bytes);
  }

  static FERRULE_INLINE Floats low_half(Words words) {
    const Words rest = words & 0x7fffU;
    const Words normal = (rest << 13) + (rest >= 0x7c00U ? splat((255U - 31U) << 23) : splat((127U - 15U) << 23));
    const auto subnormal = bit_cast<Words>(to_floats(bit_cast<Ints>(rest)) * 0x1p-24F);
    return bit_cast<Floats>(((words & 0x8000U) << 16) | (rest < 0x0400U ? subnormal : normal));
  }

  static FERRULE_INLINE Words lookup(const uint32_t* table, Words indices) {
    return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
  }

  static FERRULE_INLINE Array<Words, 4> transpose(const uint8_t* const* rows, int64_t at) {
    Array<Words, 4> words;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](int lane) FERRULE_INLINE_LAMBDA { return load_unaligned<Words>(rows[lane] + at)[i]; };
      words[i] = Words{word(0), word(1), word(2), word(3)};
    }
    return words;
  }

  static FERRULE_INLINE Shorts unsigned_pairs(Words weights, Words token) {
    const auto codes = bit_cast<Shorts>(weights);
    return (codes & 0xff) * low_bytes(token) + (codes >> 8) * high_bytes(token);
  }
  static FERRULE_INLINE Shorts signed_pairs(Words weights, Words token) {
    return low_bytes(weights) * low_bytes(token) + high_bytes(weights) * high_bytes(token);
  }
  static FERRULE_INLINE Ints add_halves(Shorts halves) {
    return (bit_cast<Ints>(bit_cast<Words>(halves) << 16) >> 16) + (bit_cast<Ints>(halves) >> 16);
  }
  static FERRULE_INLINE Words in_order(Words sum) { return sum; }

 private:
  using NarrowShorts = VectorOf<uint16_t, 2 * kLanes>::Type;
  using SignedShorts = VectorOf<int16_t, 4 * kLanes>::Type;

  static FERRULE_INLINE Words widen(const void* shorts) {
    return __builtin_convertvector(load_unaligned<NarrowShorts>(shorts), Words);
  }
  static FERRULE_INLINE Shorts high_bytes(Words bytes) { return bit_cast<Shorts>(bit_cast<SignedShorts>(bytes) >> 8); }
  static FERRULE_INLINE Shorts low_bytes(Words bytes) { return high_bytes(bytes << 8); }
};

}  // namespace ferrule::cpu
