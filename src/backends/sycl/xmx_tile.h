// The `Tile` of flash_tiles.h on the matrix units.
#pragma once

#include "backends/simt/flash_tiles.h"
#include "backends/sycl/xmx_engine.h"

namespace ferrule::intel {

template <int kColumns>
class XmxTile {
 public:
  using Value = BFloat16;

  FERRULE_INLINE explicit XmxTile(const Simt<kColumns>& simt) {
    FERRULE_UNROLL
    for (auto& sums : sums_) matrix::joint_matrix_fill(simt.item.get_sub_group(), sums, 0.0F);
  }

  template <bool kTransposes>
  FERRULE_INLINE void add(const Simt<kColumns>& simt, const Value* left, int left_pitch, const Value* right,
                          int right_pitch) {
    constexpr auto kOrder = kTransposes ? matrix::layout::col_major : matrix::layout::row_major;
    const sycl::sub_group group = simt.item.get_sub_group();
    FERRULE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::a, kXmxHeight, kSide, matrix::layout::row_major>
          rows;
      matrix::joint_matrix<sycl::sub_group, XmxValue, matrix::use::b, kSide, kColumns, kOrder> columns;
      matrix::joint_matrix_load(group, rows, xmx_operand(left + first_row(i) * left_pitch), left_pitch);
      matrix::joint_matrix_load(group, columns, xmx_operand(right + first_column(i) * (kTransposes ? right_pitch : 1)),
                                right_pitch);
      matrix::joint_matrix_mad(group, sums_[i], rows, columns, sums_[i]);
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Simt<kColumns>& simt, const Visit& visit) {
    FERRULE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      sycl::ext::intel::experimental::matrix::joint_matrix_apply(
          simt.item.get_sub_group(), sums_[i], [&](float& sum, size_t row, size_t column) FERRULE_INLINE_LAMBDA {
            visit(sum, first_row(i) + static_cast<int>(row), first_column(i) + static_cast<int>(column));
          });
    }
  }

 private:
  static constexpr int kSide = simt::FlashLayout::kSide;
  static constexpr int kParts = kSide / kXmxHeight * (kSide / kColumns);

  static FERRULE_INLINE int first_row(int part) { return part / (kSide / kColumns) * kXmxHeight; }
  static FERRULE_INLINE int first_column(int part) { return part % (kSide / kColumns) * kColumns; }

  matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kXmxHeight, kColumns> sums_[kParts];
};

template <int kColumns, class Args>
void xmx_flash(const simt::FlashWork<Args>& work, const Queue& queue) {
  simt::FlashTiles<Simt<kColumns>, XmxTile<kColumns>, Args>::launch(work, queue);
}

}  // namespace ferrule::intel
