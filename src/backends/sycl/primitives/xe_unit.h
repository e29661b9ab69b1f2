// The `Xmx` class of xmx2d.h on the hardware.
#pragma once

#include "backends/sycl/primitives/xmx2d.h"

#ifdef __SYCL_DEVICE_ONLY__
// The compiler turns calls of these names into the SPIR-V instructions. No header declares them.
using SpirvPlace = int __attribute__((ext_vector_type(2)));
using SpirvSurface = const __attribute__((opencl_global)) void*;
using SpirvFragments = __attribute__((opencl_private)) void*;
using SpirvLeft = short __attribute__((ext_vector_type(8)));
using SpirvRight = int __attribute__((ext_vector_type(8)));
using SpirvSums = float __attribute__((ext_vector_type(8)));

SYCL_EXTERNAL SpirvSums __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int depth, SpirvLeft, SpirvRight, SpirvSums,
                                                                      int types);
SYCL_EXTERNAL void __spirv_Subgroup2DBlockLoadINTEL(int value_bytes, int columns, int rows, int blocks, SpirvSurface,
                                                    int width, int height, int pitch, SpirvPlace, SpirvFragments);
SYCL_EXTERNAL void __spirv_Subgroup2DBlockLoadTransposeINTEL(int value_bytes, int columns, int rows, int blocks,
                                                             SpirvSurface, int width, int height, int pitch, SpirvPlace,
                                                             SpirvFragments);
SYCL_EXTERNAL void __spirv_Subgroup2DBlockPrefetchINTEL(int value_bytes, int columns, int rows, int blocks,
                                                        SpirvSurface, int width, int height, int pitch, SpirvPlace);
SYCL_EXTERNAL void __spirv_Subgroup2DBlockStoreINTEL(int value_bytes, int columns, int rows, int blocks, SpirvFragments,
                                                     SpirvSurface, int width, int height, int pitch, SpirvPlace);
#define FERRULE_ON_DEVICE(...) __VA_ARGS__
#else
#define FERRULE_ON_DEVICE(...)
#endif

namespace ferrule::intel {

// NOLINTBEGIN(misc-unused-parameters): the host compiles empty bodies.
struct XeUnit : Simt<kFragmentSide> {
  struct State {};
  State state;

  template <class T>
  static FERRULE_INLINE Sums mad(const Left& left, const Right& right, Sums sums) {
    // The bits that give the types of both operands.
    [[maybe_unused]] constexpr int kTypes = std::is_same_v<T, Half> ? 0xc00 : 0x3000;
    FERRULE_ON_DEVICE(
        sums = __spirv_SubgroupMatrixMultiplyAccumulateINTEL(kFragmentSide, __builtin_bit_cast(SpirvLeft, left),
                                                             __builtin_bit_cast(SpirvRight, right), sums, kTypes));
    return sums;
  }

  template <int kRows, int kBlocks>
  static FERRULE_INLINE auto load(const Surface& from, int row, int column) {
    Array<Left, kRows / kFragmentRows * kBlocks> fragments;
    FERRULE_ON_DEVICE(__spirv_Subgroup2DBlockLoadINTEL(2, kFragmentSide, kRows, kBlocks, (SpirvSurface)from.base,
                                                       from.width, from.height, from.pitch, SpirvPlace{column, row},
                                                       (SpirvFragments)&fragments));
    return fragments;
  }

  static FERRULE_INLINE Right load_transposed(const Surface& from, int row, int column) {
    Right words{};
    FERRULE_ON_DEVICE(__spirv_Subgroup2DBlockLoadTransposeINTEL(
        4, kFragmentSide / 2, kFragmentSide, 1, (SpirvSurface)from.base, from.width, from.height, from.pitch,
        SpirvPlace{column >> 1, row}, (SpirvFragments)&words));
    return words;
  }

  template <int kRows>
  static FERRULE_INLINE void prefetch_block(const Surface& from, int row, int column) {
    FERRULE_ON_DEVICE(__spirv_Subgroup2DBlockPrefetchINTEL(2, kFragmentSide, kRows, 2, (SpirvSurface)from.base,
                                                           from.width, from.height, from.pitch,
                                                           SpirvPlace{column, row}));
  }

  template <class Fragment>
  static FERRULE_INLINE void store(const Surface& to, int row, int column, Fragment values) {
    FERRULE_ON_DEVICE(__spirv_Subgroup2DBlockStoreINTEL(sizeof(values[0]), kFragmentSide, kFragmentRows, 1,
                                                        (SpirvFragments)&values, (SpirvSurface)to.base, to.width,
                                                        to.height, to.pitch, SpirvPlace{column, row}));
  }

  template <class T>
  static FERRULE_INLINE Left round(const Sums& sums) {
    Left values{};
    FERRULE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        values[i] = to_half(sums[i]).bits;
      } else {
        FERRULE_ON_DEVICE(values[i] = __spirv_ConvertFToBF16INTEL(sums[i]));
      }
    }
    return values;
  }

  template <class Body>
  static void launch(const Queue& queue, const simt::Grid& grid, const Body& body) {
    submit<RoomyEntry<OnUnit<XeUnit, Body>>>(queue, grid, OnUnit<XeUnit, Body>{body, {}});
  }
};
// NOLINTEND(misc-unused-parameters)

}  // namespace ferrule::intel
