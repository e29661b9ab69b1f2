#include "bindings/torch/scope.h"

#include <dlfcn.h>

#include <stdexcept>

#include "base/text.h"
#include "bindings/torch/settings.h"
#include "bindings/torch/xpu_shim.h"

namespace ferrule::pytorch {
namespace {

// A second pool beside PyTorch's would fight it for the cores.
class TorchThreads final : public Threads {
 public:
  int count() const override {
    uint32_t threads = 1;
    torch_get_num_threads(&threads);
    return static_cast<int>(threads);
  }

  void run(int workers, Worker worker, void* state) const override {
    std::pair job{worker, state};
    const auto call = [](int64_t /*begin*/, int64_t /*end*/, void* erased) {
      const auto& [function, argument] = *static_cast<decltype(job)*>(erased);
      function(argument);
    };
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, workers, 1, call, &job));
  }
};

// The binding links no GPU library of PyTorch's: a tensor on a GPU shows that it is loaded.
template <class Function>
Function* find_loaded(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(handle, name));
}

bool find_xpu_queue(int index, void*& queue) {
  constexpr char kLibrary[] = "libtorch_xpu.so";
  static const XpuShim shim{
      find_loaded<AOTITorchError(int32_t*)>(kLibrary, "aoti_torch_get_current_xpu_device"),
      find_loaded<AOTITorchError(const int32_t&)>(kLibrary, "aoti_torch_set_current_xpu_device"),
      find_loaded<AOTITorchError(void**)>(kLibrary, "aoti_torch_get_current_sycl_queue"),
  };
  queue = shim.current_queue(index);
  return queue != nullptr;
}

// False for a build that calls another kind of GPU "cuda".
bool find_stream(Device device, void*& stream) {
  if (device.type == DeviceType::kXpu) return find_xpu_queue(device.index, stream);
  if (device.type != DeviceType::kCuda) return true;
  static auto* const current =
      find_loaded<AOTITorchError(int32_t, void**)>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  return current != nullptr && current(device.index, &stream) == AOTI_TORCH_SUCCESS;
}

}  // namespace

Settings& settings() {
  static thread_local Settings values;
  return values;
}

Scope::Scope(const char* op, const Tensor& on_device, bool has_native_form) : op_(op), on_device_(on_device) {
  static const TorchThreads threads;
  const Settings& chosen = settings();
  context_.threads = &threads;
  context_.allocator = this;
  context_.batch_invariant = chosen.batch_invariant;
  const bool native = chosen.backend == "native";
  if ((native && has_native_form) || !find_stream(device_of(on_device), context_.stream)) {
    context_.workspace_query = &unused_workspace_bytes_;
    return;
  }
  if (!native) context_.backend = chosen.backend;
  if (chosen.on_call != nullptr) context_.tracer = this;
  if (chosen.recorder != nullptr) join(*chosen.recorder);
}

void Scope::join(Recorder& recorder) {
  constexpr size_t kSharedBytes = 1 << 20;
  const Device device = device_of(on_device_);
  if (device.type == DeviceType::kOther) return;  // It has no kernels to record.
  recorder_ = &recorder;
  if (recorder.temporaries.empty()) {
    recorder.workspace = {static_cast<std::byte*>(allocate(kSharedBytes)), kSharedBytes};
    recorder.device = device;
  }
  if (device != recorder.device) {
    throw std::runtime_error(
        text(op_, ": a recording must stay on one device, got ", recorder.device, " and ", device));
  }
  context_.recording = &recorder.recording;
  context_.workspace = recorder.workspace;
}

void* Scope::allocate(size_t bytes) {
  auto& keeper = recorder_ != nullptr ? recorder_->temporaries : temporaries_;
  return keeper.emplace_back(pytorch::allocate(on_device_, {static_cast<int64_t>(bytes)}, ScalarType::Byte)).data_ptr();
}

void Scope::on_call(const char* op, const char* backend, const char* kernel) {
  settings().on_call(op, backend, kernel);
}

std::string Scope::reason_for_fallback(const Status& status) {
  if (status.code() == StatusCode::kInvalidArgument) throw std::invalid_argument(status.message());
  if (status.code() == StatusCode::kNoKernel) return status.message().substr(status.message().find(": ") + 2);
  if (!status) throw std::runtime_error(status.message());
  return settings().backend == "native" ? "use_backend asked for it"
                                        : "this PyTorch build has no stream for the device";
}

void Scope::call_native(StableIValue* stack) const {
  // The stable ABI passes no exception on, so the Python side returns its message.
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(text("ferrule_native::", op_).c_str(), "", stack, TORCH_ABI_VERSION));
  const auto error = torch::stable::detail::to<std::string>(stack[0]);
  if (!error.empty()) throw std::runtime_error(error);
}

}  // namespace ferrule::pytorch
