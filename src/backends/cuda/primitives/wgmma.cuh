// Hopper's `wgmma`: asynchronous matrix multiplications by a warp group, with M = 64 and K = 16.
//
// An operand in shared memory uses the 128-byte swizzle. It is cut into swizzle atoms of 64 channels, which here span
// all of its rows. Each row of an atom is 128 bytes, whose 16-byte pieces are permuted by the row's number.
#pragma once

#include "backends/cuda/primitives/mma.cuh"

namespace ferrule::cuda {

inline constexpr int kWarpGroup = 128;
inline constexpr int kAtomRowBytes = 128;
inline constexpr int kAtomAlignment = 8 * kAtomRowBytes;

FERRULE_INLINE uint8_t* aligned_shared() {
  extern __shared__ __align__(kAtomAlignment) uint8_t atoms[];
  return atoms;
}

FERRULE_INLINE int swizzled(int row, int piece) { return row * kAtomRowBytes + ((piece ^ row) & 7) * 16; }

FERRULE_INLINE int warp_group() { return uniform(Simt::thread() / kWarpGroup); }

/// Makes wgmma's matrix descriptors for a tile of `kRows` rows in shared memory.
template <int kRows>
class SwizzledTile {
 public:
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;

  FERRULE_INLINE explicit SwizzledTile(const uint8_t* shared)
      : low_((shared_address(shared) & 0x3ffff) >> 4 | kAtomBytes / 16 << 16) {}

  /// The tile that starts this many 16-byte pieces later.
  FERRULE_INLINE SwizzledTile moved(int pieces) const {
    SwizzledTile other = *this;
    other.low_ += pieces;
    return other;
  }

  /// For a step whose K axis is 16 channels.
  FERRULE_INLINE uint64_t channels(int step) const { return at(step / 4 * kAtomBytes + step % 4 * 32); }
  /// For a step whose K axis is 16 rows.
  FERRULE_INLINE uint64_t rows(int step, int first_atom = 0) const {
    return at(first_atom * kAtomBytes + 16 * step * kAtomRowBytes);
  }

 private:
  static constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;

  FERRULE_INLINE uint64_t at(int offset) const {
    return kSwizzle128 | uint64_t{kAtomAlignment / 16} << 32 | (low_ + offset / 16);
  }

  uint32_t low_;
};

/// One step of an A operand, with the 32-byte swizzle.
struct alignas(256) SwizzledStep {
  uint8_t rows[64][32];

  FERRULE_INLINE uint8_t* piece(int row, int index) { return rows[row] + ((index ^ row / 4) & 1) * 16; }
  FERRULE_INLINE uint64_t descriptor() const {
    return uint64_t{3} << 62 | uint64_t{8 * 32 / 16} << 32 | (shared_address(this) & 0x3ffff) >> 4;
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FERRULE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FERRULE_HOPPER_ASM(...) __trap()
#endif

#define FERRULE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define FERRULE_SUMS_16(i) FERRULE_SUMS_4(i), FERRULE_SUMS_4((i) + 4), FERRULE_SUMS_4((i) + 8), FERRULE_SUMS_4((i) + 12)
#define FERRULE_SUMS_64(i) \
  FERRULE_SUMS_16(i), FERRULE_SUMS_16((i) + 16), FERRULE_SUMS_16((i) + 32), FERRULE_SUMS_16((i) + 48)
#define FERRULE_TEN(n) \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define FERRULE_32 "{" FERRULE_TEN() FERRULE_TEN(1) FERRULE_TEN(2) "%30, %31}, "
#define FERRULE_SIXTY FERRULE_TEN() FERRULE_TEN(1) FERRULE_TEN(2) FERRULE_TEN(3) FERRULE_TEN(4) FERRULE_TEN(5)
#define FERRULE_INTS_4(i) "+r"(sums[i]), "+r"(sums[(i) + 1]), "+r"(sums[(i) + 2]), "+r"(sums[(i) + 3])
#define FERRULE_INTS_16(i) FERRULE_INTS_4(i), FERRULE_INTS_4((i) + 4), FERRULE_INTS_4((i) + 8), FERRULE_INTS_4((i) + 12)
#define FERRULE_INTS_64(i) \
  FERRULE_INTS_16(i), FERRULE_INTS_16((i) + 16), FERRULE_INTS_16((i) + 32), FERRULE_INTS_16((i) + 48)
#define FERRULE_128                                                                             \
  "{" FERRULE_SIXTY FERRULE_TEN(6) FERRULE_TEN(7) FERRULE_TEN(8) FERRULE_TEN(9) FERRULE_TEN(10) \
      FERRULE_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
#define FERRULE_WORDS(left) "r"((left)[0]), "r"((left)[1]), "r"((left)[2]), "r"((left)[3])
#define FERRULE_WGMMA(width, operands, ...)                                                                     \
  if constexpr (std::is_same_v<T, Half>) {                                                                      \
    FERRULE_HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                                      \
    FERRULE_HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

/// Queries times keys. Without `kAdds`, the accumulators are overwritten.
template <class T, bool kAdds>
FERRULE_INLINE void start_scores(Array<float, 16>& sums, const Words4& queries, uint64_t keys) {
  FERRULE_WGMMA(32, "{" FERRULE_TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, %21, 1, 1, 0;",
                FERRULE_SUMS_16(0) : FERRULE_WORDS(queries), "l"(keys), "n"(int{kAdds}))
}

template <class T, bool kAdds>
FERRULE_INLINE void start_scores(Array<float, 32>& sums, const Words4& queries, uint64_t keys) {
  FERRULE_WGMMA(64, FERRULE_32 "{%32, %33, %34, %35}, %36, %37, 1, 1, 0;", FERRULE_SUMS_16(0),
                FERRULE_SUMS_16(16) : FERRULE_WORDS(queries), "l"(keys), "n"(int{kAdds}))
}

template <class T, bool kAdds>
FERRULE_INLINE void start_scores(Array<float, 32>& sums, uint64_t queries, uint64_t keys) {
  FERRULE_WGMMA(64, FERRULE_32 "%32, %33, %34, 1, 1, 0, 0;", FERRULE_SUMS_16(0), FERRULE_SUMS_16(16) : "l"(queries),
                "l"(keys), "n"(int{kAdds}))
}

template <class T, bool kAdds>
FERRULE_INLINE void start_scores(Array<float, 64>& sums, uint64_t queries, uint64_t keys) {
  FERRULE_WGMMA(128, "{" FERRULE_SIXTY "%60, %61, %62, %63}, %64, %65, %66, 1, 1, 0, 0;",
                FERRULE_SUMS_64(0) : "l"(queries), "l"(keys), "n"(int{kAdds}))
}

/// Dequantised rows of a weight times tokens.
template <class T>
FERRULE_INLINE void start_tokens(Array<float, 16>& sums, const Words4& rows, uint64_t tokens) {
  start_scores<T, true>(sums, rows, tokens);
}

template <class T>
FERRULE_INLINE void start_tokens(Array<float, 32>& sums, const Words4& rows, uint64_t tokens) {
  start_scores<T, true>(sums, rows, tokens);
}

template <class T>
FERRULE_INLINE void start_tokens(Array<float, 64>& sums, const Words4& rows, uint64_t tokens) {
  FERRULE_WGMMA(128, "{" FERRULE_SIXTY "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;",
                FERRULE_SUMS_64(0) : FERRULE_WORDS(rows), "l"(tokens))
}

template <class T>
FERRULE_INLINE void start_tokens(Array<float, 128>& sums, const Words4& rows, uint64_t tokens){
    FERRULE_WGMMA(256, FERRULE_128 "{%128, %129, %130, %131}, %132, 1, 1, 1, 0;", FERRULE_SUMS_64(0),
                  FERRULE_SUMS_64(64) : FERRULE_WORDS(rows), "l"(tokens))}

/// 64 tokens times 256 rows of a weight, in int8 with K = 32.
FERRULE_INLINE void start_codes([[maybe_unused]] Array<int32_t, 128>& sums, [[maybe_unused]] uint64_t tokens,
                                [[maybe_unused]] uint64_t rows) {
  FERRULE_HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " FERRULE_128
                     "%128, %129, 1;" : FERRULE_INTS_64(0),
                     FERRULE_INTS_64(64) : "l"(tokens), "l"(rows));
}

/// Probabilities times values.
template <class T>
FERRULE_INLINE void start_values(Array<float, 128>& sums, uint64_t probabilities, uint64_t values) {
  FERRULE_WGMMA(256, FERRULE_128 "%128, %129, 1, 1, 1, 0, 1;", FERRULE_SUMS_64(0),
                FERRULE_SUMS_64(64) : "l"(probabilities), "l"(values))
}

template <class T>
FERRULE_INLINE void start_values(Array<float, 16>& sums, const Words4& probabilities, uint64_t values) {
  FERRULE_WGMMA(32, "{" FERRULE_TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, 1;",
                FERRULE_SUMS_16(0) : FERRULE_WORDS(probabilities), "l"(values))
}

template <class T>
FERRULE_INLINE void start_values(Array<float, 64>& sums, const Words4& probabilities, uint64_t values){
    FERRULE_WGMMA(128, "{" FERRULE_SIXTY "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;",
                  FERRULE_SUMS_64(0) : FERRULE_WORDS(probabilities), "l"(values))}
#undef FERRULE_WGMMA
#undef FERRULE_WORDS
#undef FERRULE_128
#undef FERRULE_INTS_64
#undef FERRULE_INTS_16
#undef FERRULE_INTS_4
#undef FERRULE_SIXTY
#undef FERRULE_32
#undef FERRULE_TEN
#undef FERRULE_SUMS_64
#undef FERRULE_SUMS_16
#undef FERRULE_SUMS_4

/// Hides the word from the compiler, which then keeps it in a register and does not compute it again.
FERRULE_INLINE uint32_t kept(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

/// Keeps the compiler from moving other uses of these registers across this point.
template <int kCount>
FERRULE_INLINE void pin(Array<float, kCount>& sums) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
FERRULE_INLINE void pin(Array<int32_t, kCount>& sums) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

template <int kCount>
FERRULE_INLINE void pin(Array<Words4, kCount>& operands) {
  FERRULE_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

/// Must come between other instructions' use of a register and wgmma's.
FERRULE_INLINE void wgmma_fence() { FERRULE_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
FERRULE_INLINE void wgmma_commit() { FERRULE_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

/// Waits for all but the newest `kPending` commit groups.
template <int kPending>
FERRULE_INLINE void wgmma_wait() {
  FERRULE_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// `stmatrix`, the inverse of `load_matrices`.
template <bool kTransposes>
FERRULE_INLINE void store_matrices([[maybe_unused]] void* row, [[maybe_unused]] const Words4& words) {
#define FERRULE_STORE(form)                                                            \
  FERRULE_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4" form                              \
                     ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory")
  if constexpr (kTransposes) {
    FERRULE_STORE(".trans");
  } else {
    FERRULE_STORE("");
  }
#undef FERRULE_STORE
}

/// Makes the writes to shared memory that this thread has seen visible to wgmma and TMA.
FERRULE_INLINE void publish_writes() { FERRULE_HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

/// `setmaxnreg`. A block of three warp groups starts with 168 registers for each thread.
template <int kCount>
FERRULE_INLINE void set_registers() {
  if constexpr (kCount > 168) {
    FERRULE_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    FERRULE_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

#undef FERRULE_HOPPER_ASM

/// Whether the device has wgmma, and the module was built with it.
bool has_wgmma_code(const Queue& queue);

}  // namespace ferrule::cuda
