// A `Product` for emulated_unit.h on real matrix units, through `joint_matrix`. The CPU device runs it on AMX, whose
// right operand has the same pairs of rows as XMX's. The fragments pass through local (shared) memory.
#pragma once

#include "backends/sycl/gemm/xmx_mainloop.h"
#include "tests/cpp/sycl/emulated_unit.h"

namespace ferrule::intel {

struct AmxProduct {
  struct Room {
    float sums[kFragmentRows][kFragmentSide];
    uint32_t right[kFragmentSide / 2][kFragmentSide];
    uint16_t left[kFragmentRows][kFragmentSide];
  };
  static constexpr int kSubGroupBytes = sizeof(Room);

  template <class T>
  static FERRULE_INLINE Sums mad(const sycl::sub_group& group, uint8_t* local, const Left& left, const Right& right,
                                 Sums sums) {
    // Most processors with AMX lack its fp16.
    if constexpr (std::is_same_v<T, Half>) return ShuffleProduct::mad<T>(group, local, left, right, sums);
    Room& room = *reinterpret_cast<Room*>(local);
    const auto lane = static_cast<int>(group.get_local_linear_id());
    FERRULE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      room.sums[i][lane] = sums[i];
      room.right[i][lane] = right[i];
      room.left[i][lane] = left[i];
    }
    sycl::group_barrier(group);
    using matrix::joint_matrix, matrix::layout, matrix::use;
    joint_matrix<sycl::sub_group, XmxValue, use::a, kFragmentRows, kFragmentSide, layout::row_major> a;
    joint_matrix<sycl::sub_group, XmxValue, use::b, kFragmentSide, kFragmentSide, layout::ext_intel_packed> b;
    joint_matrix<sycl::sub_group, float, use::accumulator, kFragmentRows, kFragmentSide> c;
    matrix::joint_matrix_load(group, a, in_local(reinterpret_cast<XmxValue*>(room.left)), kFragmentSide);
    matrix::joint_matrix_load(group, b, in_local(reinterpret_cast<XmxValue*>(room.right)), 2 * kFragmentSide);
    matrix::joint_matrix_load(group, c, in_local(&room.sums[0][0]), kFragmentSide, layout::row_major);
    matrix::joint_matrix_mad(group, c, a, b, c);
    matrix::joint_matrix_store(group, c, in_local(&room.sums[0][0]), kFragmentSide, layout::row_major);
    sycl::group_barrier(group);
    FERRULE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) sums[i] = room.sums[i][lane];
    return sums;
  }
};

}  // namespace ferrule::intel
