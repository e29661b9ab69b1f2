#include "runtime/registry.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "backends/ascend/module.h"
#include "backends/cpu/module.h"
#include "backends/reference/module.h"
#include "base/text.h"
#include "ferrule/backends.h"
#include "runtime/module_loader.h"
#include "runtime/openmp_threads.h"

namespace ferrule {
namespace {

struct Loaded : LoadedModule {
  std::string preferred_variant;  // From the environment.
};

struct Family {
  const char* name;
  DeviceType device_type;
  const Loaded& (*load)();
  std::span<const std::string_view> ops = {};  // Empty if it has every op.
};

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

const Loaded& load_cpu() {
  static const Loaded loaded{{&cpu::module(), {}}, environment("FERRULE_CPU_ISA")};
  return loaded;
}

const Loaded& load_cuda() {
  static const Loaded loaded{load_module("cuda", "nvcc"), {}};
  return loaded;
}

const Loaded& load_sycl() {
  static const std::string width = environment("FERRULE_SYCL_SUB_GROUP");
  static const Loaded loaded{load_module("sycl", "icpx"), width.empty() ? "" : "sg" + width};
  return loaded;
}

const Loaded& load_ascend() {
  static const Loaded loaded{{&ascend::module(), {}}, {}};
  return loaded;
}

const Loaded& load_reference() {
  static const Loaded loaded{{&reference::module(), {}}, {}};
  return loaded;
}

// The first family of a device type is that device's own.
constexpr Family kFamilies[] = {
    {"cpu", DeviceType::kCpu, load_cpu},
    {"cuda", DeviceType::kCuda, load_cuda},
    {"sycl", DeviceType::kXpu, load_sycl},
    {"ascend", DeviceType::kNpu, load_ascend, ascend::kOps},
    {"reference", DeviceType::kCpu, load_reference},
};

template <class Value, class Member>
const Family* find_family(const Value& value, Member member) {
  const auto* found = std::ranges::find(kFamilies, value, member);
  return found == std::end(kFamilies) ? nullptr : found;
}

std::span<const Backend> variants_of(const Module& module) {
  return {module.backends, static_cast<size_t>(module.backend_count)};
}

// Returns null and says why if the variant, or with none named every variant, cannot run.
const Backend* find_variant(const Loaded& loaded, std::string_view variant, const Queue& queue, std::string& problem) {
  if (loaded.module == nullptr) {
    problem = loaded.problem;
    return nullptr;
  }
  if (variant.empty()) variant = loaded.preferred_variant;
  ErrorText reason = nullptr;
  for (const Backend& backend : variants_of(*loaded.module)) {
    if (!variant.empty() && variant != backend.variant) continue;
    reason = backend.problem(queue);
    if (reason == nullptr) return &backend;
  }
  if (reason != nullptr) {
    problem = reason;
  } else {
    problem = text("it has no variant '", variant, "', only");
    for (const Backend& backend : variants_of(*loaded.module)) problem += text(" '", backend.variant, "'");
  }
  return nullptr;
}

BackendInfo describe(const Family& family) {
  BackendInfo info{family.name, family.device_type, {}, {}, {}};
  const Loaded& loaded = family.load();
  const Backend* preferred = find_variant(loaded, {}, {}, info.problem);
  if (preferred != nullptr) {
    info.variants.emplace_back(preferred->variant);
    for (const Backend& backend : variants_of(*loaded.module)) {
      if (&backend != preferred && backend.problem({}) == nullptr) info.variants.emplace_back(backend.variant);
    }
  }
  if (loaded.module != nullptr && loaded.module->devices != nullptr) {
    const DeviceApi& devices = *loaded.module->devices;
    for (int device = 0; device < devices.count(); ++device) info.devices.emplace_back(devices.describe(device));
  }
  return info;
}

}  // namespace

Status find_target(const Context& context, Device device, Target& target) {
  const Family* family = find_family(device.type, &Family::device_type);
  std::string_view variant;
  bool named = false;
  if (!context.backend.empty()) {
    const size_t colon = context.backend.find(':');
    const Family* wanted = find_family(context.backend.substr(0, colon), &Family::name);
    if (wanted == nullptr) return {StatusCode::kInvalidArgument, text("there is no back end '", context.backend, "'")};
    const bool reaches_host = wanted->device_type == DeviceType::kCpu || wanted->device_type == DeviceType::kXpu;
    if (device.type == DeviceType::kCpu && !reaches_host) {
      return {StatusCode::kInvalidArgument, text("the ", wanted->name, " back end cannot reach tensors on the cpu")};
    }
    // Tensors on a GPU stay with its own back end.
    named = device.type == DeviceType::kCpu || wanted == family;
    if (named) family = wanted;
    if (named && colon != std::string_view::npos) variant = context.backend.substr(colon + 1);
  }
  if (family == nullptr) return {StatusCode::kNoKernel, "Ferrule has no kernels for this kind of device"};

  target.name = family->name;
  target.queue = {device.index, context.stream, context.threads != nullptr ? context.threads : &openmp_threads(),
                  nullptr, device.type != family->device_type};
  target.queue.is_batch_invariant = context.batch_invariant;
  std::string problem;
  target.backend = find_variant(family->load(), variant, target.queue, problem);
  if (target.backend != nullptr) return {};
  // A wish that cannot be met is the caller's error, and must not end in a slower fallback.
  const bool wished = named || device.type == DeviceType::kCpu;
  return {wished ? StatusCode::kInvalidArgument : StatusCode::kNoKernel,
          text("the ", family->name, " back end cannot run: ", problem)};
}

Status check_has_op(DeviceType type, std::string_view op) {
  const Family* family = find_family(type, &Family::device_type);
  if (family == nullptr || family->ops.empty() || std::ranges::count(family->ops, op) > 0) return {};
  std::string message = text("the ", family->name, " back end does not have this op, only");
  for (const std::string_view name : family->ops) message += text(name == family->ops.front() ? " " : ", ", name);
  return {StatusCode::kNoKernel, message};
}

const DeviceApi* device_api(DeviceType type) {
  const Family* family = find_family(type, &Family::device_type);
  const Module* module = family == nullptr ? nullptr : family->load().module;
  return module == nullptr ? nullptr : module->devices;
}

std::vector<BackendInfo> backends() {
  std::vector<BackendInfo> infos;
  for (const Family& family : kFamilies) infos.push_back(describe(family));
  return infos;
}

BackendInfo backend_info(const std::string& name) {
  const Family* family = find_family(name, &Family::name);
  if (family == nullptr) return {name, DeviceType::kOther, {}, {}, "there is no such back end"};
  return describe(*family);
}

}  // namespace ferrule
