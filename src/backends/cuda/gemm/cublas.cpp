#include "backends/cuda/gemm/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "backends/cuda/devices.h"
#include "base/text.h"

namespace ferrule::cuda {
namespace {

using Handle = void*;
using Owned = std::unique_ptr<void, int (*)(Handle)>;

// From cublasLt.h, which a toolkit need not have.
constexpr int kComputeFloat32 = 68;
constexpr int kTransposesFirst = 3;
constexpr int kTransposed = 1;

struct Library {
  int (*create)(Handle*);
  int (*create_descriptor)(Handle*, int compute, cudaDataType scale);
  int (*set_attribute)(Handle, int attribute, const void* value, size_t bytes);
  int (*destroy_descriptor)(Handle);
  int (*create_layout)(Handle*, cudaDataType, uint64_t rows, uint64_t columns, int64_t stride);
  int (*destroy_layout)(Handle);
  int (*multiply)(Handle, Handle descriptor, const void* alpha, const void* a, Handle, const void* b, Handle,
                  const void* beta, const void* c, Handle, void* d, Handle, const void* algorithm, void* workspace,
                  size_t, void* stream);
};

const Library* library() {
  static const Library* const found = []() -> const Library* {
    // A copy that a framework has already loaded comes before any other.
    void* file = nullptr;
    for (const int mode : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
        if (file == nullptr) file = dlopen(name, RTLD_LAZY | mode);
      }
    }
    static Library functions{};
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(file, name));
      return function != nullptr;
    };
    const bool whole = file != nullptr && find(functions.create, "cublasLtCreate") &&
                       find(functions.create_descriptor, "cublasLtMatmulDescCreate") &&
                       find(functions.set_attribute, "cublasLtMatmulDescSetAttribute") &&
                       find(functions.destroy_descriptor, "cublasLtMatmulDescDestroy") &&
                       find(functions.create_layout, "cublasLtMatrixLayoutCreate") &&
                       find(functions.destroy_layout, "cublasLtMatrixLayoutDestroy") &&
                       find(functions.multiply, "cublasLtMatmul");
    return whole ? &functions : nullptr;
  }();
  return found;
}

void check_cublas(int status) {
  if (status != 0) throw std::runtime_error(text("cuBLASLt failed with status ", status));
}

/// cuBLASLt sets itself up on first use. This lets it do so while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

Handle handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, Handle> handles;
  const std::lock_guard lock(mutex);
  Handle& handle = handles[device];
  if (handle == nullptr) check_cublas(library()->create(&handle));
  return handle;
}

// cuBLASLt's matrices are column-major, so it sees each of ours transposed.
Owned layout_of(const Rows& rows) {
  Handle layout = nullptr;
  check_cublas(library()->create_layout(&layout, CUDA_R_16BF, rows.width, rows.count, rows.pitches[0] / 2));
  return {layout, library()->destroy_layout};
}

}  // namespace

bool has_cublas() { return library() != nullptr; }

void cublas_gemm(const Rows& out, const Rows& x, const Rows& weight, const Queue& queue) {
  const DeviceScope scope(queue.device);
  const RelaxedCapture relaxed;
  Handle descriptor = nullptr;
  check_cublas(library()->create_descriptor(&descriptor, kComputeFloat32, CUDA_R_32F));
  const Owned owned(descriptor, library()->destroy_descriptor);
  check_cublas(library()->set_attribute(descriptor, kTransposesFirst, &kTransposed, sizeof(kTransposed)));
  const Owned out_layout = layout_of(out);
  const float one = 1;
  const float zero = 0;
  // With no workspace cuBLASLt cannot use split-K, and so rounds no partial sum to bf16.
  check_cublas(library()->multiply(handle_of(queue.device), descriptor, &one, weight.data, layout_of(weight).get(),
                                   x.data, layout_of(x).get(), &zero, out.data, out_layout.get(), out.data,
                                   out_layout.get(), nullptr, nullptr, 0, queue.stream));
}

}  // namespace ferrule::cuda
