// The layer under the xmx2d kernels: the matrix instruction (DPAS) and the 2D block loads of Xe2 and Ponte Vecchio, as
// SPV_INTEL_subgroup_matrix_multiply_accumulate and SPV_INTEL_2d_block_io define them.
//
// A kernel is written over an `Xmx` class, which is a `Simt<16>` with the members below. xe_unit.h has the hardware's,
// and the tests have an emulation. All 16 lanes must make each call together, with the same surface and place. Rows and
// columns count values. Outside its surface, a load gives zeros, and a store or a prefetch does nothing.
//
//     mad<T>(left, right, sums)                    sums + left . right, for operands of the 16-bit type T
//     load<kRows, kBlocks>(surface, row, column)   kBlocks blocks of kRows x 16, side by side, as `Left`s from the top
//                                                  of the first block on
//     load_transposed(surface, row, column)        16 x 16, as a `Right` in which each lane has a row of the surface
//     prefetch_block<kRows>(surface, row, column)  kRows x 32
//     store(surface, row, column, values)          8 x 16, of a `Left` or of `Sums`
//     round<T>(sums)                               as a `Left`
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/sycl/simt_layer.h"

// For loops over a lane's fragments, which must be unrolled to stay in registers.
#ifndef FERRULE_UNROLL_FRAGMENTS
#define FERRULE_UNROLL_FRAGMENTS FERRULE_UNROLL
#endif

namespace ferrule::intel {

/// A lane's part of a matrix, or fragment, is always one of its 16 columns.
using Left = uint16_t __attribute__((vector_size(16)));   // 8 rows.
using Right = uint32_t __attribute__((vector_size(32)));  // 16 rows, two to a word (VNNI), the first in the low half.
using Sums = float __attribute__((vector_size(32)));      // 8 rows.

inline constexpr int kFragmentRows = 8;
inline constexpr int kFragmentSide = 16;
/// The 16-bit values in a cache line, which is the most that one load takes from a row.
inline constexpr int kLineValues = 32;

/// A matrix in global memory.
struct Surface {
  static constexpr int kAlignment = 64;
  static constexpr int64_t kMaxSide = 1 << 24;

  const void* base;
  int width;  // In bytes, as is the pitch.
  int height;
  int pitch;

  /// Whether the hardware takes this shape. The base must be aligned as well.
  static bool fits(int64_t width, int64_t height, int64_t pitch) {
    return width >= kAlignment && width % 4 == 0 && width <= pitch && pitch % 16 == 0 && pitch <= kMaxSide &&
           height <= kMaxSide;
  }

  /// Whether all of the rows make one surface.
  static bool fits(const Rows& rows) {
    return rows.levels == 1 && reinterpret_cast<uintptr_t>(rows.data) % kAlignment == 0 &&
           fits(rows.row_bytes(), rows.count, rows.pitches[0]);
  }

  /// For a tensor of [tokens, heads, width]: the pitch of a head's surface, or 0 unless one can start at every row.
  static int token_pitch(const Rows& rows, int64_t heads) {
    const int64_t pitch = rows.count > heads ? rows.row(heads) - rows.data : rows.row_bytes();
    return rows.aligned_to(kAlignment) && fits(rows.row_bytes(), rows.count / heads, pitch) ? static_cast<int>(pitch)
                                                                                            : 0;
  }
};

/// Makes a kernel over `Xmx` one over `Simt<16>`. `state` is the rest of that class.
template <class Xmx, class Body>
struct OnUnit {
  static constexpr bool kNeedsRegisters = requires { requires Body::kNeedsRegisters; };
  Body body;
  typename Xmx::State state;

  FERRULE_INLINE void operator()(const Simt<kFragmentSide>& simt) const { body(Xmx{simt, state}); }
};

/// Two fragments of results, one above the other, as the right operand of another product. No value changes lanes.
template <class T, class Xmx>
FERRULE_INLINE Right as_right(const Xmx& xmx, const Sums& upper, const Sums& lower) {
  return __builtin_bit_cast(Right, Array<Left, 2>{xmx.template round<T>(upper), xmx.template round<T>(lower)});
}

/// 16 x 16 values as the left operand, transposed. The hardware transposes only whole words, which are split here.
template <class Xmx>
FERRULE_INLINE Array<Left, 2> load_transposed_left(const Xmx& xmx, const Surface& surface, int row, int column) {
  return __builtin_bit_cast(Array<Left, 2>, xmx.load_transposed(surface, row, column));
}

/// 16 values of each lane's own row, from global or local memory. They are aligned to 16 bytes.
template <class Xmx>
FERRULE_INLINE Right gather_right(const Xmx& xmx, const void* values) {
  const auto* bytes = static_cast<const uint8_t*>(values);
  return __builtin_bit_cast(Right, Array<simt::Bytes16, 2>{xmx.load16(bytes), xmx.load16(bytes + 16)});
}

template <class Xmx, class T>
FERRULE_INLINE T from_lane(const Xmx& xmx, T value, int lane) {
  return sycl::group_broadcast(xmx.item.get_sub_group(), value, lane);
}

FERRULE_INLINE simt::Pack as_pack(const Sums& sums) { return __builtin_bit_cast(simt::Pack, sums); }
FERRULE_INLINE Sums as_sums(const simt::Pack& values) { return __builtin_bit_cast(Sums, values); }

/// The lane's column of results, as 8 adjacent values that are aligned to 16 bytes.
template <class Xmx, class T>
FERRULE_INLINE Sums load_column(const Xmx& xmx, const T* from) {
  return as_sums(simt::Stored<T, kFragmentRows>::load(xmx, from).values());
}

template <class Xmx, class T>
FERRULE_INLINE void store_column(const Xmx& xmx, T* to, const Sums& sums) {
  if constexpr (std::is_same_v<T, float>) {
    simt::Stored<T, kFragmentRows>::round(as_pack(sums)).store(xmx, to);
  } else {
    xmx.store16(to, __builtin_bit_cast(simt::Bytes16, xmx.template round<T>(sums)));
  }
}

}  // namespace ferrule::intel
