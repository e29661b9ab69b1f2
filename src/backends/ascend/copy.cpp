#include "backends/ascend/kernels.h"
#include "backends/ascend/views.h"

namespace ferrule::ascend {

// Axes beyond aclnn's eight are a loop over calls.
void compose(Sequence& ops, const CopyArgs& args) {
  constexpr int kMaxRank = 8;
  // A copy within one dtype moves bits, so fp16 serves for bf16 too.
  const DType dtype = args.element_bytes == 2 ? DType::kFloat16 : DType::kFloat32;
  Dims shape;
  Dims strides;
  for (int axis = min_of(args.rank, kMaxRank) - 1; axis >= 0; --axis) {
    shape.push_back(args.sizes[axis]);
    strides.push_back(args.pitches[axis] / args.element_bytes);
  }
  for (int64_t first = 0; first < args.count;) {
    const TensorView strided(args.strided_element(first), dtype, shape, strides);
    const auto dense = TensorView::contiguous(moved(args.dense, first * args.element_bytes), dtype, shape);
    args.to_dense ? ops.copy(dense, strided) : ops.copy(strided, dense);
    first += dense.element_count();
  }
}

}  // namespace ferrule::ascend
