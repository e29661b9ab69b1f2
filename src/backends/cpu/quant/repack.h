#pragma once

#include "backends/cpu/gemm/panel.h"
#include "backends/cpu/parallel.h"

namespace ferrule::cpu {

/// Converts a weight between GGUF order and the interleaved layout of panel.h.
template <class Simd, class Format>
void repack(const RepackArgs& args, const Queue& queue) {
  const WeightRows& weight = args.weight;
  const int64_t blocks = weight.width / Format::kBlockSize;
  const int64_t matrix_panels = ceil_div(weight.rows_per_matrix, kPanelRows);
  const int64_t panels = weight.bytes.count / weight.rows_per_matrix * matrix_panels;

  parallel_for(queue, panels, kPanelRows * weight.bytes.width, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t in_matrix = panel % matrix_panels * kPanelRows;
      const int64_t first_row = panel / matrix_panels * weight.rows_per_matrix + in_matrix;
      const int64_t rows = min_of<int64_t>(kPanelRows, weight.rows_per_matrix - in_matrix);
      if (args.layout == WeightLayout::kInterleaved && rows == kPanelRows) {
        Panel<Simd, Format>(weight, first_row).blocks(0, blocks, args.out.row(first_row));
        continue;
      }
      for (int64_t row = first_row; row < first_row + rows; ++row) {
        const WeightRow<Format> from(weight, row);
        uint8_t* to = args.out.row(row);
        for (int64_t block = 0; block < blocks; ++block, to += Format::kBlockBytes) {
          const uint8_t* bytes = from.block(block, to);
          if (bytes != to) memcpy(to, bytes, Format::kBlockBytes);
        }
      }
    }
  });
}

}  // namespace ferrule::cpu
