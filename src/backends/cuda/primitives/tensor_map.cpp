#include "backends/cuda/primitives/tensor_map.h"

#include <cuda.h>
#include <dlfcn.h>

#include "backends/cuda/devices.h"

namespace ferrule::cuda {
namespace {

struct Axis {
  int64_t size;
  int64_t pitch;
};

std::optional<TensorMap> map_bytes(const Rows& bytes, Axis rows, Axis matrices, int box_bytes, int box_rows,
                                   CUtensorMapSwizzle swizzle, const Queue& queue) {
  // The runtime has loaded the driver, which the module does not link.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  if (encode == nullptr || !facts(queue.device).is_hopper_or_later || !bytes.in_whole_pieces() ||
      rows.size > INT32_MAX || rows.pitch < bytes.width || matrices.pitch <= 0)
    return {};

  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(bytes.width), static_cast<cuuint64_t>(rows.size),
                              static_cast<cuuint64_t>(matrices.size)};
  const cuuint64_t pitches[] = {static_cast<cuuint64_t>(rows.pitch), static_cast<cuuint64_t>(matrices.pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes), static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, bytes.data, sizes, pitches, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    return {};
  return bit_cast<TensorMap>(map);
}

}  // namespace

std::optional<TensorMap> map_weight(const MatmulArgs& args, int box_bytes, int box_rows, const Queue& queue) {
  const Rows& bytes = args.weight.bytes;
  const int64_t matrix_pitch = args.experts > 1 ? bytes.row(args.out.width) - bytes.data : bytes.pitches[0];
  return map_bytes(bytes, {args.out.width, bytes.pitches[0]}, {args.experts, matrix_pitch}, box_bytes, box_rows,
                   CU_TENSOR_MAP_SWIZZLE_NONE, queue);
}

std::optional<TensorMap> map_rows(const Rows& rows, int box_rows, const Queue& queue) {
  return map_heads(rows, 1, box_rows, queue);
}

std::optional<TensorMap> map_heads(const Rows& rows, int heads, int box_tokens, const Queue& queue) {
  const auto axis = [&](int64_t size, int64_t step) {
    return Axis{size, size > 1 ? rows.row(step) - rows.data : rows.row_bytes()};
  };
  return map_bytes(rows.as_bytes(), axis(rows.count / heads, heads), axis(heads, 1), 128, box_tokens,
                   CU_TENSOR_MAP_SWIZZLE_128B, queue);
}

}  // namespace ferrule::cuda
