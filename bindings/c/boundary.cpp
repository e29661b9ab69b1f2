#include "boundary.h"

#include <cstdio>

namespace ferrule::c {
namespace {

constexpr int kMaxRank = 64;
thread_local char last_error[2048];

Dims dense_strides(const char* name, const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    require(!__builtin_mul_overflow(stride, shape[axis], &stride), name, " has too many elements: ", shape);
  }
  return strides;
}

}  // namespace

TensorView view(const char* name, const ferrule_tensor* tensor) {
  const auto& [data, dtype, rank, sizes, steps, device_type, device_index] = given(name, tensor);
  require(rank >= 0 && rank <= kMaxRank, name, " must have 0 to ", kMaxRank, " dimensions, got ", rank);
  require(rank == 0 || sizes != nullptr, name, " must have a shape, got NULL");
  require(dtype >= FERRULE_FLOAT32 && dtype <= FERRULE_BOOL, name, " has the unknown dtype ", dtype);
  require(device_type >= FERRULE_CPU && device_type <= FERRULE_NPU, name, " has the unknown device type ", device_type);
  const Dims shape(std::span(sizes, rank));
  return {data,
          static_cast<DType>(dtype),
          shape,
          steps != nullptr ? Dims(std::span(steps, rank)) : dense_strides(name, shape),
          {static_cast<DeviceType>(device_type), device_index}};
}

std::optional<TensorView> optional_view(const char* name, const ferrule_tensor* tensor) {
  return tensor != nullptr ? std::optional(view(name, tensor)) : std::nullopt;
}

ferrule_status fail(ferrule_status code, const char* function, const char* message) noexcept {
  std::snprintf(last_error, sizeof(last_error), "%s%s%s", function != nullptr ? function : "",
                function != nullptr ? ": " : "", message);
  return code;
}

CallersContext::CallersContext(const ferrule_context* context) {
  if (context == nullptr) return;
  threads_ = context->threads;
  require(threads_ == nullptr || (threads_->count >= 1 && threads_->run != nullptr),
          "threads must have a count of at least 1, and a function");
  require(context->workspace != nullptr || context->workspace_bytes == 0, "workspace must not be NULL, with ",
          context->workspace_bytes, " bytes");
  context_ = {.stream = context->stream,
              .threads = threads_ != nullptr ? static_cast<const Threads*>(this) : nullptr,
              .workspace = {static_cast<std::byte*>(context->workspace), context->workspace_bytes},
              .backend = context->backend != nullptr ? context->backend : "",
              .recording = context->recording,
              .workspace_query = context->workspace_query};
  for (const void* next = context->next; next != nullptr;) {
    const auto& option = *static_cast<const ferrule_option*>(next);
    require(option.name == FERRULE_OPTION_BATCH_INVARIANT, "next has the unknown option ", option.name);
    context_.batch_invariant = option.value != 0;
    next = option.next;
  }
}

}  // namespace ferrule::c

const char* ferrule_last_error() { return ferrule::c::last_error; }
