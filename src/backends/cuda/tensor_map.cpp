#include "backends/cuda/tensor_map.h"

#include <cuda.h>
#include <dlfcn.h>

#include "backends/cuda/devices.h"

namespace ferrule::cuda {

std::optional<TensorMap> map_weight(const MatmulArgs& args, int box_bytes, int box_rows, const Queue& queue) {
  // The runtime has loaded the driver, which the module does not link.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const Rows& bytes = args.weight.bytes;
  if (encode == nullptr || !facts(queue.device).has_copy_engine || !bytes.in_whole_pieces() ||
      args.out.width > INT32_MAX)
    return {};

  const auto matrix_pitch =
      static_cast<cuuint64_t>(args.experts > 1 ? bytes.row(args.out.width) - bytes.data : bytes.pitches[0]);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(bytes.width), static_cast<cuuint64_t>(args.out.width),
                              static_cast<cuuint64_t>(args.experts)};
  const cuuint64_t pitches[] = {static_cast<cuuint64_t>(bytes.pitches[0]), matrix_pitch};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes), static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const bool encoded = pitches[0] >= sizes[0] && matrix_pitch > 0 &&
                       encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, bytes.data, sizes, pitches, box, steps,
                              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  if (!encoded) return {};
  return bit_cast<TensorMap>(map);
}

}  // namespace ferrule::cuda
