#include "runtime/layout.h"

namespace ferrule {
namespace {

// Visits the axes before `end_axis`, innermost first, as (size, pitch in bytes). Axes of size 1 are dropped, and
// neighbours that one pitch describes are merged.
template <class Visit>
void for_merged_axes(const TensorView& tensor, int end_axis, const Visit& visit) {
  int64_t size = 1;
  int64_t pitch = 0;
  for (int axis = end_axis - 1; axis >= 0; --axis) {
    if (tensor.size(axis) == 1) continue;
    const int64_t axis_pitch = tensor.stride(axis) * size_of(tensor.dtype());
    if (size > 1 && axis_pitch != size * pitch) {
      visit(size, pitch);
      size = 1;
    }
    if (size == 1) pitch = axis_pitch;
    size *= tensor.size(axis);
  }
  if (size > 1) visit(size, pitch);
}

}  // namespace

std::optional<Rows> rows_in_place(const TensorView& tensor) {
  const int64_t width = tensor.size(-1);
  if (width > 1 && tensor.stride(-1) != 1) return std::nullopt;
  Rows rows = Rows::dense(tensor.data(), tensor.dtype(), 1, width);
  int levels = 0;
  for_merged_axes(tensor, tensor.rank() - 1, [&](int64_t size, int64_t pitch) {
    if (levels < Rows::kMaxLevels) rows.pitches[levels] = pitch;
    if (levels < Rows::kMaxLevels - 1 && size < Divisor::kLimit) rows.sizes[levels] = Divisor::of(size);
    rows.count *= size;
    ++levels;
  });
  if (levels > Rows::kMaxLevels || (levels > 1 && rows.count >= Divisor::kLimit)) return std::nullopt;
  rows.levels = max_of(levels, 1);
  return rows;
}

bool is_contiguous(const TensorView& tensor) {
  bool contiguous = true;
  int axes = 0;
  for_merged_axes(tensor, tensor.rank(), [&](int64_t /*size*/, int64_t pitch) {
    contiguous = ++axes == 1 && pitch == size_of(tensor.dtype());
  });
  return contiguous;
}

MemoryRange memory_of(const TensorView& tensor) {
  if (tensor.element_count() == 0) return {};
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  return MemoryRange::of(tensor.data(), elements * size_of(tensor.dtype()));
}

MemoryRange memory_of(const Rows& rows) {
  if (!rows.exists()) return {};
  return MemoryRange::of(rows.data, rows.row(rows.count - 1) - rows.data + rows.row_bytes());
}

CopyArgs copy_args(const TensorView& tensor, uint8_t* dense, bool to_dense) {
  CopyArgs args{
      dense, static_cast<uint8_t*>(tensor.data()), to_dense, size_of(tensor.dtype()), 0, tensor.element_count(), {},
      {}};
  for_merged_axes(tensor, tensor.rank(), [&](int64_t size, int64_t pitch) {
    args.sizes[args.rank] = size;
    args.pitches[args.rank++] = pitch;
  });
  return args;
}

}  // namespace ferrule
