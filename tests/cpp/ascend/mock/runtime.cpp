// The mock's libascendcl: devices, contexts, memory that the host cannot read, and streams that run as late as they
// may. FERRULE_MOCK_NPUS and FERRULE_MOCK_CHIP describe another machine.
#include "tests/cpp/ascend/mock/runtime.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace ferrule::mock_cann {
namespace {

struct Stream;

struct Context {
  int device;
  Stream* default_stream;
};

struct Stream {
  const Context* context;
  std::vector<std::function<void()>> work = {};
};

struct Allocation {
  int device;
  size_t size;
  std::byte* contents;
};

struct Machine {
  std::mutex mutex;
  std::deque<Context> contexts;
  std::deque<Stream> streams;
  std::map<int, Context*> default_contexts;
  std::map<uintptr_t, Allocation> allocations;
  Controls controls;
  Counts counts;

  // Fails any program that leaks, such as the conformance suite.
  ~Machine() {
    if (counts.handles == 0 && allocations.empty()) return;
    std::fprintf(stderr, "%d handles and %zu allocations were leaked\n", counts.handles, allocations.size());
    std::_Exit(1);
  }
} machine;

thread_local Context* current = nullptr;
thread_local std::string recent_message;

const char* setting(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

int device_count() { return std::stoi(setting("FERRULE_MOCK_NPUS", "2")); }

Context* new_context(int device) {
  require(machine.counts.is_started, kNoContext, "aclInit was not called");
  require(device >= 0 && device < device_count(), kInvalidDevice, "there is no device ", device);
  Context& context = machine.contexts.emplace_back(Context{device, nullptr});
  context.default_stream = &machine.streams.emplace_back(Stream{&context});
  return &context;
}

Stream& stream_of(aclrtStream handle) {
  require_device();
  if (handle == nullptr) return *current->default_stream;
  for (Stream& stream : machine.streams) {
    if (&stream == handle && stream.context == current) return stream;
  }
  throw Refusal{kStreamNotInContext, "the stream is not in the current context"};
}

void finish(Stream& stream) {
  for (const auto& work : std::exchange(stream.work, {})) work();
}

const std::pair<const uintptr_t, Allocation>* allocation_at(uintptr_t address) {
  const auto after = machine.allocations.upper_bound(address);
  if (after == machine.allocations.begin()) return nullptr;
  const auto& found = *std::prev(after);
  return address - found.first < found.second.size ? &found : nullptr;
}

void* map_pages(size_t bytes, int protection) {
  void* pages = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, kInvalidRuntimeArgument, "cannot allocate ", bytes, " bytes");
  return pages;
}

void* host_address(const void* pointer, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return allocation_at(address) != nullptr ? contents_of(address, bytes) : const_cast<void*>(pointer);
}

}  // namespace

Controls& controls() { return machine.controls; }
Counts& counts() { return machine.counts; }

int answer(const std::function<void()>& body) {
  const std::lock_guard lock(machine.mutex);
  try {
    body();
    return ACL_SUCCESS;
  } catch (const Refusal& refusal) {
    recent_message = refusal.what();
    return refusal.code;
  }
}

void count_down_to_fault() {
  int& calls = machine.controls.calls_before_fault;
  if (calls < 0) return;
  --calls;
  require(calls >= 0, kInnerError, "an injected fault");
}

void require_device() { require(current != nullptr, kNoContext, "the thread has no context"); }

std::byte* contents_of(uintptr_t address, size_t bytes) {
  const auto* found = allocation_at(address);
  require(found != nullptr && address - found->first + bytes <= found->second.size, kInvalidRuntimeArgument, bytes,
          " bytes are not within an allocation");
  require(found->second.device == current->device, kInvalidRuntimeArgument, "the memory is on another device");
  return found->second.contents + (address - found->first);
}

void enqueue(aclrtStream stream, std::function<void()> work) { stream_of(stream).work.push_back(std::move(work)); }

}  // namespace ferrule::mock_cann

using namespace ferrule::mock_cann;

aclError aclInit(const char* /*config_path*/) {
  return answer([] {
    require(!std::exchange(machine.counts.is_started, true), ACL_ERROR_REPEAT_INITIALIZE, "aclInit was called before");
  });
}

const char* aclGetRecentErrMsg() {
  static thread_local std::string taken;
  taken = std::exchange(recent_message, {});
  return taken.empty() ? nullptr : taken.c_str();
}

const char* aclrtGetSocName() { return setting("FERRULE_MOCK_CHIP", "Ascend910B3"); }

aclError aclrtGetDeviceCount(uint32_t* count) {
  return answer([&] { *count = device_count(); });
}

aclError aclrtGetDevice(int32_t* device) {
  return answer([&] {
    require_device();
    *device = current->device;
  });
}

aclError aclrtSetDevice(int32_t device) {
  return answer([&] {
    Context*& context = machine.default_contexts[device];
    if (context == nullptr) context = new_context(device);
    current = context;
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t device) {
  return answer([&] { *context = current = new_context(device); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return answer([&] {
    require_device();
    *context = current;
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return answer([&] {
    require(context != nullptr, kNoContext, "the context is null");
    current = static_cast<Context*>(context);
  });
}

aclError aclrtCreateStream(aclrtStream* stream) {
  return answer([&] {
    require_device();
    *stream = &machine.streams.emplace_back(Stream{current});
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return answer([&] { finish(stream_of(stream)); });
}

aclError aclrtSynchronizeDevice() {
  return answer([] {
    require_device();
    for (Stream& stream : machine.streams) {
      if (stream.context->device == current->device) finish(stream);
    }
  });
}

aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy /*policy*/) {
  return answer([&] {
    require_device();
    require(bytes > 0, kInvalidRuntimeArgument, "the size must not be 0");
    auto* contents = static_cast<std::byte*>(map_pages(bytes, PROT_READ | PROT_WRITE));
    *memory = map_pages(bytes, PROT_NONE);
    machine.allocations[reinterpret_cast<uintptr_t>(*memory)] = {current->device, bytes, contents};
  });
}

// As CANN documents, neither this nor the copy waits for a stream.
aclError aclrtFree(void* memory) {
  return answer([&] {
    const auto node = machine.allocations.extract(reinterpret_cast<uintptr_t>(memory));
    require(!node.empty(), kInvalidRuntimeArgument, "the memory is not allocated");
    munmap(node.mapped().contents, node.mapped().size);
    munmap(memory, node.mapped().size);
  });
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind /*kind*/) {
  return answer([&] {
    require_device();
    require(bytes <= room, kInvalidRuntimeArgument, "the destination is too small");
    std::memcpy(host_address(to, bytes), host_address(from, bytes), bytes);
  });
}
