// The `Tile` of tile.h on XMX, Intel's counterpart of tensor cores.
#pragma once

#include "backends/simt/deltanet/delta_rule.h"
#include "backends/simt/mla/flash_tiles.h"
#include "backends/sycl/gemm/xmx_mainloop.h"

namespace ferrule::intel {

/// Intel's GPU compiler crashes on access to a matrix's single elements, so each result reaches the lanes' accumulators
/// through local (shared) memory.
template <int kColumns>
class XmxTile {
 public:
  using Value = BFloat16;

  FERRULE_INLINE explicit XmxTile(const Simt<kColumns>& /*simt*/) {}

  template <bool kTransposes>
  FERRULE_INLINE void add(const Simt<kColumns>& simt, simt::LocalTiles<Value> left, simt::LocalTiles<Value> right,
                          int steps, simt::LocalTiles<float> room) {
    constexpr auto kOrder = kTransposes ? matrix::layout::col_major : matrix::layout::row_major;
    const sycl::sub_group group = simt.item.get_sub_group();
    if (steps <= 0) return;  // A loop that may be skipped can crash the CPU device's compiler for AMX.
    FERRULE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kXmxHeight, kColumns> product;
      matrix::joint_matrix_fill(group, product, 0.0F);
      FERRULE_NO_UNROLL
      for (int i = 0; i < steps; ++i) {
        matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::a, kXmxHeight, kSide, matrix::layout::row_major>
            rows;
        matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::b, kSide, kColumns, kOrder> columns;
        matrix::joint_matrix_load(group, rows, xmx_operand(left.at(i, first_row(part), 0)), left.pitch);
        matrix::joint_matrix_load(
            group, columns,
            xmx_operand(kTransposes ? right.at(i, first_column(part), 0) : right.at(i, 0, first_column(part))),
            right.pitch);
        matrix::joint_matrix_mad(group, product, rows, columns, product);
      }
      matrix::joint_matrix_store(group, product, in_local(room.first), room.pitch, matrix::layout::row_major);
      simt.sub_group_barrier();
      FERRULE_UNROLL
      for (int row = 0; row < kXmxHeight; ++row) sums_[part * kXmxHeight + row] += *room.at(0, row, simt.lane());
      simt.sub_group_barrier();
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Simt<kColumns>& simt, const Visit& visit) {
    // The compiler cannot hoist a shuffle out of a loop. That stops it from keeping an address for each accumulator.
    const int lane = sycl::select_from_group(simt.item.get_sub_group(), simt.lane(), simt.lane());
    FERRULE_UNROLL
    for (int i = 0; i < kParts * kXmxHeight; ++i)
      visit(sums_[i], first_row(i / kXmxHeight) + i % kXmxHeight, first_column(i / kXmxHeight) + lane);
  }

 private:
  static constexpr int kSide = simt::kTileSide;
  static constexpr int kParts = kSide / kXmxHeight * (kSide / kColumns);

  static FERRULE_INLINE int first_row(int part) { return part / (kSide / kColumns) * kXmxHeight; }
  static FERRULE_INLINE int first_column(int part) { return part % (kSide / kColumns) * kColumns; }

  Array<float, kParts * kXmxHeight> sums_{};
};

template <int kColumns, class Args>
void xmx_flash(const simt::FlashWork<Args>& work, const Queue& queue) {
  simt::FlashTiles<Simt<kColumns>, XmxTile<kColumns>, Args>::launch(work, queue);
}

template <int kColumns>
void xmx_index(const simt::IndexBatch& batch, const Queue& queue) {
  simt::IndexTiles<Simt<kColumns>, XmxTile<kColumns>>::launch(batch, queue);
}

template <int kColumns>
void xmx_chunks(const simt::DeltaChunks& chunks, const Queue& queue) {
  simt::run_delta_chunks<Simt<kColumns>, XmxTile<kColumns>>(chunks, queue);
}

}  // namespace ferrule::intel
