// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "backends/cpu/simd/pair_dot.h"

namespace ferrule::cpu {

struct Avx2 : Vectors<8> {
  using Dot = PairDot<Avx2>;
  static constexpr int kTileTokens = 4;

  static FERRULE_INLINE Floats load(const float* values) { return _mm256_loadu_ps(values); }
  static FERRULE_INLINE Floats load(const Half* values) { return _mm256_cvtph_ps(load_unaligned<__m128i>(values)); }
  static FERRULE_INLINE Floats load(const BFloat16* values) {
    // The broadcast is part of the load, so this takes one shuffle where widening and shifting take two steps.
    const Words places{0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
    return bit_cast<Floats>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_unaligned<__m128i>(values)), raw(places)));
  }

  static FERRULE_INLINE void store(float* to, Floats values) { _mm256_storeu_ps(to, values); }
  static FERRULE_INLINE void store(Half* to, Floats values) {
    store_unaligned(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
  static FERRULE_INLINE void store(BFloat16* to, Floats values) {
    store_unaligned(to, narrow(bfloat16_bits<Avx2>(values)));
  }

  static FERRULE_INLINE Words pack(Half /*type*/, Floats first, Floats second) {
    return bit_cast<Words>(_mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                            _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)));
  }
  static FERRULE_INLINE Words pack(BFloat16 /*type*/, Floats first, Floats second) {
    const Words lower_first{0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                            0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
    const __m256i a = _mm256_shuffle_epi8(raw(first), raw(lower_first));
    const __m256i b = _mm256_shuffle_epi8(raw(second), raw(lower_first));
    const __m256i upper = _mm256_unpackhi_epi64(a, b);
    const Shorts lower = bit_cast<Shorts>(_mm256_unpacklo_epi64(a, b)) | (bit_cast<Shorts>(upper) & 1);
    const __m256i carries = _mm256_cmpgt_epi16(raw(lower ^ 0x8000), __m256i{});
    // As `round_upper_halves`. Saturation keeps the last positive NaN from wrapping, and the maximum the last negative.
    const __m256i rounded = _mm256_max_epu16(_mm256_subs_epi16(upper, carries), upper);
    return bit_cast<Words>(_mm256_permute4x64_epi64(rounded, 0b11'01'10'00));
  }

  static FERRULE_INLINE void stream(void* to, Words words) {
    _mm256_stream_si256(static_cast<__m256i*>(to), raw(words));
  }
  static FERRULE_INLINE void end_streams() { _mm_sfence(); }

  static FERRULE_INLINE void store_bytes(uint8_t* to, Words words) {
    store_unaligned(to, _mm_cvtsi128_si64(_mm_packus_epi16(narrow(words), __m128i{})));
  }

  static FERRULE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static FERRULE_INLINE Floats clamp(Floats values, Floats least, Floats most) {
    return _mm256_min_ps(most, _mm256_max_ps(least, values));
  }

  template <bool kSigned>
  static FERRULE_INLINE Floats widen_bytes(const void* bytes) {
    const __m128i packed = _mm_cvtsi64_si128(load_unaligned<int64_t>(bytes));
    return _mm256_cvtepi32_ps(kSigned ? _mm256_cvtepi8_epi32(packed) : _mm256_cvtepu8_epi32(packed));
  }

  static FERRULE_INLINE Ints store_rounded(int8_t* to, Floats values) {
    const __m256i rounded = _mm256_cvtps_epi32(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
    store_unaligned(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
    return bit_cast<Ints>(rounded);
  }

  static FERRULE_INLINE Words load_bytes(const uint8_t* bytes) {
    return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_unaligned<int64_t>(bytes))));
  }
  static FERRULE_INLINE Words pick_bytes(Words table, Words picks) {
    return bit_cast<Words>(_mm256_shuffle_epi8(raw(table), raw(picks)));
  }

  static FERRULE_INLINE Floats low_half(Words words) { return _mm256_cvtph_ps(narrow(words & 0xffffU)); }

  static FERRULE_INLINE Words lookup(const uint32_t* table, Words indices) {
    return bit_cast<Words>(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), raw(indices), 4));
  }

  static FERRULE_INLINE Array<Words, 4> transpose(const uint8_t* const* rows, int64_t at) {
    __m256i both[4];
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      both[i] = _mm256_set_m128i(load_unaligned<__m128i>(rows[i + 4] + at), load_unaligned<__m128i>(rows[i] + at));
    }
    const __m256i low01 = _mm256_unpacklo_epi32(both[0], both[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(both[2], both[3]);
    const __m256i high01 = _mm256_unpackhi_epi32(both[0], both[1]);
    const __m256i high23 = _mm256_unpackhi_epi32(both[2], both[3]);
    return {bit_cast<Words>(_mm256_unpacklo_epi64(low01, low23)), bit_cast<Words>(_mm256_unpackhi_epi64(low01, low23)),
            bit_cast<Words>(_mm256_unpacklo_epi64(high01, high23)),
            bit_cast<Words>(_mm256_unpackhi_epi64(high01, high23))};
  }

  static FERRULE_INLINE Shorts unsigned_pairs(Words weights, Words token) {
    return bit_cast<Shorts>(_mm256_maddubs_epi16(raw(weights), raw(token)));
  }
  /// The instruction wants one side unsigned, so the weights' signs move to the token, whose codes are never -128.
  static FERRULE_INLINE Shorts signed_pairs(Words weights, Words token) {
    return bit_cast<Shorts>(
        _mm256_maddubs_epi16(_mm256_abs_epi8(raw(weights)), _mm256_sign_epi8(raw(token), raw(weights))));
  }
  static FERRULE_INLINE Ints add_halves(Shorts halves) {
    return bit_cast<Ints>(_mm256_madd_epi16(raw(halves), _mm256_set1_epi16(1)));
  }

  /// Stops the compiler from regrouping a chain of integer additions, which would spill their terms.
  static FERRULE_INLINE Words in_order(Words sum) {
    asm("" : "+x"(sum));
    return sum;
  }

 private:
  template <class Vector>
  static FERRULE_INLINE __m256i raw(Vector vector) {
    return bit_cast<__m256i>(vector);
  }

  static FERRULE_INLINE __m128i narrow(Words words) {
    return _mm_packus_epi32(_mm256_castsi256_si128(raw(words)), _mm256_extracti128_si256(raw(words), 1));
  }
};

}  // namespace ferrule::cpu
