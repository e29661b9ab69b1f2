#include "backends/sycl/devices.h"

#include <link.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "base/text.h"
#include "kernel/define.h"

namespace ferrule::intel {
namespace {

struct Machine {
  std::vector<sycl::queue> queues;  // One for each device, GPUs first.
  std::string problem;              // Why there are none.
};

// Queues cannot pass between two runtimes, as between a framework's and another that this module would load.
std::string find_foreign_runtime() {
  std::string found;
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* result) {
    const std::string_view path = library->dlpi_name;
    const std::string_view name = path.substr(path.rfind('/') + 1);
    const std::string own = text("libsycl.so.", __LIBSYCL_MAJOR_VERSION);
    if (name.starts_with("libsycl.so.") && name != own && !name.starts_with(own + ".")) {
      *static_cast<std::string*>(result) =
          text("this process uses the SYCL runtime ", name, ", and the module was built for ", own,
               "; build Ferrule with the oneAPI release that PyTorch uses");
    }
    return 0;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

// A GPU shows up once for each driver interface. Frameworks number those of Level Zero.
std::vector<sycl::device> find_devices() {
  const std::vector<sycl::device> all = sycl::device::get_devices();
  std::vector<sycl::device> devices;
  const auto add = [&](sycl::backend interface, bool gpus) {
    for (const sycl::device& device : all) {
      if (device.get_backend() == interface && (gpus ? device.is_gpu() : device.is_cpu()) &&
          device.has(sycl::aspect::usm_device_allocations) && device.has(sycl::aspect::fp16)) {
        devices.push_back(device);
      }
    }
  };
  add(sycl::backend::ext_oneapi_level_zero, true);
  if (devices.empty()) add(sycl::backend::opencl, true);
  add(sycl::backend::opencl, false);
  return devices;
}

// Never destroyed: at exit the runtime may be gone first.
Machine& machine() {
  static Machine& found = *[] {
    auto* machine = new Machine{{}, find_foreign_runtime()};
    if (!machine->problem.empty()) return machine;
    const ErrorText error = catch_error([&] {
      for (const sycl::device& device : find_devices())
        machine->queues.emplace_back(device, sycl::property::queue::in_order{});
    });
    if (error != nullptr) machine->problem = text("the SYCL runtime failed: ", error);
    if (machine->queues.empty() && error == nullptr) {
      machine->problem = "the SYCL runtime finds no device; install Intel's GPU driver or its OpenCL CPU runtime";
    }
    return machine;
  }();
  return found;
}

sycl::queue* find_queue(const Queue& queue) {
  std::vector<sycl::queue>& own = machine().queues;
  if (queue.host_tensors) return !own.empty() && own.back().get_device().is_cpu() ? &own.back() : nullptr;
  if (queue.stream != nullptr) return static_cast<sycl::queue*>(queue.stream);
  return queue.device >= 0 && static_cast<size_t>(queue.device) < own.size() ? &own[queue.device] : nullptr;
}

DeviceFacts read_facts(const sycl::device& device) {
  namespace info = sycl::info::device;
  // Beyond these, a work-group would have an Xe core to itself.
  constexpr size_t kMaxThreads = 512;
  constexpr uint64_t kMaxLocalBytes = 64 << 10;
  constexpr int kEnginesPerXeCore = 8;
  const auto units = static_cast<int>(device.get_info<info::max_compute_units>());
  return {text(device.get_info<info::name>(), device.is_cpu() ? " (OpenCL CPU device)" : ""),
          {device.is_gpu() ? ceil_div(units, kEnginesPerXeCore) : units,
           static_cast<int>(min_of(device.get_info<info::max_work_group_size>(), kMaxThreads)),
           static_cast<int>(min_of<uint64_t>(device.get_info<info::local_mem_size>(), kMaxLocalBytes))},
          device.get_info<info::sub_group_sizes>(),
          device.is_gpu() && device.has(sycl::aspect::ext_intel_matrix)};
}

int device_count() { return static_cast<int>(machine().queues.size()); }

template <class Work>
ErrorText on_device(int device, const Work& work) {
  return catch_error([&] {
    sycl::queue* queue = find_queue({.device = device});
    if (queue == nullptr) throw std::runtime_error(text("there is no SYCL device ", device));
    work(*queue);
  });
}

ErrorText allocate(int device, size_t bytes, void** memory) {
  return on_device(device, [&](sycl::queue& queue) {
    *memory = sycl::aligned_alloc_device(kScratchAlignment, bytes, queue);
    if (*memory == nullptr) throw std::runtime_error(text("the device has no ", bytes, " bytes free"));
  });
}

void release(int device, void* memory) {
  on_device(device, [&](sycl::queue& queue) {
    queue.wait();  // sycl::free does not wait for kernels that use the memory.
    sycl::free(memory, queue);
  });
}

ErrorText copy(int device, void* to, const void* from, size_t bytes) {
  return on_device(device, [&](sycl::queue& queue) { queue.memcpy(to, from, bytes).wait_and_throw(); });
}

const char* describe(int device) { return facts({.device = device}).description.c_str(); }

constexpr DeviceApi kDeviceApi{device_count, describe, allocate, release, copy};

}  // namespace

ErrorText problem(const Queue& queue, int sub_group_width) {
  if (!machine().problem.empty()) return machine().problem.c_str();
  const sycl::queue* found = find_queue(queue);
  if (found == nullptr) {
    return queue.host_tensors ? "CPU tensors need the OpenCL CPU device, and there is none"
                              : "there is no device of that index";
  }
  if (!found->is_in_order()) return "the queue must be in-order";
  return catch_error([&] {
    const auto& widths = facts(queue).sub_group_widths;
    if (std::ranges::find(widths, static_cast<size_t>(sub_group_width)) == widths.end()) {
      throw std::runtime_error(text("the device has no sub-groups of ", sub_group_width));
    }
  });
}

sycl::queue& queue_of(const Queue& queue) { return *find_queue(queue); }

const DeviceFacts& facts(const Queue& queue) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<sycl::device, DeviceFacts>;
  const sycl::device device = queue_of(queue).get_device();
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  return known.emplace(device, read_facts(device)).first->second;
}

const DeviceApi& device_api() { return kDeviceApi; }

}  // namespace ferrule::intel
