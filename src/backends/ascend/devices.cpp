#include "backends/ascend/devices.h"

#include <stdexcept>

#include "backends/ascend/cann.h"
#include "base/text.h"
#include "kernel/define.h"

namespace ferrule::ascend {
namespace {

struct Machine {
  int count = 0;
  std::string chip;     // CANN names one for all devices.
  std::string problem;  // Why none can run.
};

// Earlier chips lack bf16, and some of the ops. "Ascend910B" with no number is one of those.
bool is_supported(std::string_view chip) {
  return (chip.starts_with("Ascend910B") && chip != "Ascend910B") || chip.starts_with("Ascend910_9") ||
         chip.starts_with("Ascend950");
}

// Does not call aclInit, so that a program can list the back ends and then start CANN with its own settings.
void survey(Machine& machine) {
  uint32_t count = 0;
  check(cann().aclrtGetDeviceCount(&count), "aclrtGetDeviceCount");
  if (count == 0) throw std::runtime_error("CANN finds no device");
  const char* chip = cann().aclrtGetSocName();
  machine.count = static_cast<int>(count);
  machine.chip = chip != nullptr ? chip : "an unknown chip";
  if (!is_supported(machine.chip)) {
    throw std::runtime_error(text("it needs an Atlas A2, an Atlas A3 or an Ascend 950, and found ", machine.chip));
  }
}

const Machine& machine() {
  static const Machine found = [] {
    Machine machine;
    if (const ErrorText error = catch_error([&] { survey(machine); })) machine.problem = error;
    return machine;
  }();
  return found;
}

void start_cann() {
  static const aclError status = cann().aclInit(nullptr);
  if (status != ACL_ERROR_REPEAT_INITIALIZE) check(status, "aclInit");
}

template <class Work>
ErrorText on_device(int device, const Work& work) {
  if (const ErrorText reason = problem({.device = device})) return reason;
  return catch_error([&] {
    const DeviceScope scope(device);
    work();
  });
}

ErrorText allocate(int device, size_t bytes, void** memory) {
  // CANN refuses a size of 0.
  return on_device(device, [&] {
    check(cann().aclrtMalloc(memory, max_of<size_t>(bytes, 1), ACL_MEM_MALLOC_HUGE_FIRST), "aclrtMalloc");
  });
}

// Unlike CUDA's, CANN's release and copy do not wait for earlier work.
void release(int device, void* memory) {
  on_device(device, [&] {
    cann().aclrtSynchronizeDevice();
    check(cann().aclrtFree(memory), "aclrtFree");
  });
}

ErrorText copy(int device, void* to, const void* from, size_t bytes) {
  return on_device(device, [&] {
    check(cann().aclrtSynchronizeStream(nullptr), "aclrtSynchronizeStream");
    if (bytes > 0) check(cann().aclrtMemcpy(to, bytes, from, bytes, ACL_MEMCPY_DEFAULT), "aclrtMemcpy");
  });
}

constexpr DeviceApi kDeviceApi{
    .count = [] { return machine().count; },
    .describe = [](int /*device*/) { return machine().chip.c_str(); },
    .allocate = allocate,
    .release = release,
    .copy = copy,
};

}  // namespace

ErrorText problem(const Queue& queue) {
  if (!machine().problem.empty()) return machine().problem.c_str();
  return queue.device >= 0 && queue.device < machine().count ? nullptr : "there is no device of that index";
}

const DeviceApi& device_api() { return kDeviceApi; }

DeviceScope::DeviceScope(int device) {
  start_cann();
  int32_t current = 0;
  if (cann().aclrtGetDevice(&current) == ACL_SUCCESS) {
    if (current == device) return;
    check(cann().aclrtGetCurrentContext(&previous_), "aclrtGetCurrentContext");
  }
  check(cann().aclrtSetDevice(device), "aclrtSetDevice");
}

// The context and not the device, since the program may have made a context of its own.
DeviceScope::~DeviceScope() {
  if (previous_ != nullptr) cann().aclrtSetCurrentContext(previous_);
}

}  // namespace ferrule::ascend
