// The `Mainloop` of tiled_gemm.h on XMX, Intel's counterpart of tensor cores.
#pragma once

#include "backends/sycl/gemm/sub_group_mainloop.h"

namespace ferrule::intel {

namespace matrix = sycl::ext::oneapi::experimental::matrix;

using XmxValue = sycl::ext::oneapi::bfloat16;
inline constexpr int kXmxHeight = 8;

template <class T>
FERRULE_INLINE auto in_local(T* address) {
  return sycl::address_space_cast<sycl::access::address_space::local_space, sycl::access::decorated::no>(address);
}

FERRULE_INLINE auto xmx_operand(const BFloat16* values) { return in_local(reinterpret_cast<const XmxValue*>(values)); }

/// XMX multiplies 8 x 16 by 16 x `kColumns`, in a sub-group of `kColumns` lanes: 8 on Alchemist, and 16 after it.
template <int kColumns>
class XmxMainloop : public Tile {
 public:
  FERRULE_INLINE explicit XmxMainloop(const Simt<kColumns>& simt) {
    // The CPU device's compiler for AMX merges two equal tiles, and then loses one at a barrier. So the zeros differ.
    FERRULE_UNROLL
    for (int i = 0; i < kParts; ++i)
      matrix::joint_matrix_fill(simt.item.get_sub_group(), sums_[i], i == 0 ? 0.0F : -0.0F);
  }

  FERRULE_INLINE void add(const Simt<kColumns>& simt, const BFloat16* x, const BFloat16* weight, int pitch) {
    const sycl::sub_group group = simt.item.get_sub_group();
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < kDepth; depth += kInner) {
      FERRULE_UNROLL
      for (int i = 0; i < kParts; ++i) {
        matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::a, kXmxHeight, kInner, matrix::layout::row_major>
            tokens;
        matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::b, kInner, kColumns, matrix::layout::col_major>
            rows;
        matrix::joint_matrix_load(group, tokens, xmx_operand(x + first_token(i) * pitch + depth), pitch);
        matrix::joint_matrix_load(group, rows, xmx_operand(weight + first_row(i) * pitch + depth), pitch);
        matrix::joint_matrix_mad(group, sums_[i], tokens, rows, sums_[i]);
      }
    }
  }

  FERRULE_INLINE void store(const Simt<kColumns>& simt, float* sums) const {
    FERRULE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      matrix::joint_matrix_store(simt.item.get_sub_group(), sums_[i],
                                 in_local(sums + first_token(i) * kRows + first_row(i)), kRows,
                                 matrix::layout::row_major);
    }
  }

 private:
  static constexpr int kInner = 16;
  static constexpr int kParts = kTokens / kXmxHeight * (kRows / kColumns);

  static FERRULE_INLINE int first_token(int part) { return part / (kRows / kColumns) * kXmxHeight; }
  static FERRULE_INLINE int first_row(int part) { return part % (kRows / kColumns) * kColumns; }

  matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kXmxHeight, kColumns> sums_[kParts];
};

template <int kColumns>
void xmx_gemm(const simt::TiledGemmArgs& args, const Queue& queue) {
  simt::TiledGemm<Simt<kColumns>, XmxMainloop<kColumns>>::launch(args, queue);
}

}  // namespace ferrule::intel
