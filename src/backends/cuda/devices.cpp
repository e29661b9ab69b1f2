#include "backends/cuda/devices.h"

#include <stdexcept>

#include "base/text.h"
#include "kernel/define.h"

namespace ferrule::cuda {
namespace {

constexpr int kOldestMajor = 8;

struct Machine {
  std::vector<DeviceFacts> devices;
  std::string problem;  // Why there are none.
};

std::string version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }

std::string explain_no_devices(cudaError_t result) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0 || result == cudaErrorStubLibrary) return "no NVIDIA driver is installed";
  if (result == cudaErrorInsufficientDriver) {
    return text("the driver supports CUDA ", version_text(driver), ", and the module was built with ",
                version_text(CUDART_VERSION));
  }
  return cudaGetErrorString(result == cudaSuccess ? cudaErrorNoDevice : result);
}

DeviceFacts read_facts(int device) {
  cudaDeviceProp properties{};
  const cudaError_t result = cudaGetDeviceProperties(&properties, device);
  if (result != cudaSuccess) return {"unknown", cudaGetErrorString(result), {}};
  const std::string description =
      text(properties.name, ", sm_", properties.major, properties.minor, ", ", properties.totalGlobalMem >> 30, " GiB");
  return {description,
          properties.major >= kOldestMajor ? "" : text(description, " is older than sm_", kOldestMajor, "0"),
          {properties.multiProcessorCount, properties.maxThreadsPerBlock,
           static_cast<int>(properties.sharedMemPerBlockOptin)},
          properties.major >= 9,
          properties.major == 9};
}

const Machine& machine() {
  static const Machine found = [] {
    Machine machine;
    int count = 0;
    const cudaError_t result = cudaGetDeviceCount(&count);
    if (result != cudaSuccess || count == 0) return Machine{{}, explain_no_devices(result)};
    for (int device = 0; device < count; ++device) machine.devices.push_back(read_facts(device));
    return machine;
  }();
  return found;
}

int device_count() { return static_cast<int>(machine().devices.size()); }

template <class Work>
ErrorText on_device(int device, const Work& work) {
  return catch_error([&] {
    const DeviceScope scope(device);
    check(work());
  });
}

constexpr DeviceApi kDeviceApi{
    .count = device_count,
    .describe = [](int device) { return facts(device).description.c_str(); },
    .allocate = [](int device, size_t bytes,
                   void** memory) { return on_device(device, [&] { return cudaMalloc(memory, bytes); }); },
    .release = [](int device, void* memory) { on_device(device, [&] { return cudaFree(memory); }); },
    .copy =
        [](int device, void* to, const void* from, size_t bytes) {
          return on_device(device, [&] { return cudaMemcpy(to, from, bytes, cudaMemcpyDefault); });
        },
};

}  // namespace

ErrorText problem(const Queue& queue) {
  if (machine().devices.empty()) return machine().problem.c_str();
  if (queue.device < 0 || queue.device >= device_count()) return "there is no device of that index";
  const std::string& reason = facts(queue.device).problem;
  return reason.empty() ? nullptr : reason.c_str();
}

const DeviceFacts& facts(int device) { return machine().devices[device]; }

const DeviceApi& device_api() { return kDeviceApi; }

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next call can succeed.
  throw std::runtime_error(text("CUDA error: ", cudaGetErrorString(result)));
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  check(cudaGetDevice(&current));
  if (current == device) return;
  check(cudaSetDevice(device));
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

}  // namespace ferrule::cuda
