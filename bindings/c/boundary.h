// Where C meets C++: arguments become views, and every failure becomes a code with a message.
#pragma once

#include <exception>
#include <new>
#include <optional>
#include <stdexcept>

#include "base/text.h"
#include "ferrule/context.h"
#include "ferrule/ferrule.h"
#include "ferrule/tensor.h"

struct ferrule_recording : ferrule::Recording {};

namespace ferrule::c {

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw std::invalid_argument(text(parts...));
}

template <class T>
T& given(const char* name, T* pointer) {
  require(pointer != nullptr, name, " must not be NULL");
  return *pointer;
}

/// Of an enumeration that runs from 0 to `last`.
template <class Enum>
Enum member(const char* name, int32_t number, Enum last) {
  const auto most = static_cast<int32_t>(last);
  require(number >= 0 && number <= most, name, " must be from 0 to ", most, ", got ", number);
  return static_cast<Enum>(number);
}

template <class T>
std::optional<T> unless_zero(T number) {
  return number != 0 ? std::optional(number) : std::nullopt;
}

TensorView view(const char* name, const ferrule_tensor* tensor);
std::optional<TensorView> optional_view(const char* name, const ferrule_tensor* tensor);

/// Keeps the message for the thread, and allocates nothing.
ferrule_status fail(ferrule_status code, const char* function, const char* message) noexcept;

template <class Work>
ferrule_status guarded(const char* function, const Work& work) noexcept {
  try {
    const Status status = work();
    return status ? FERRULE_OK : fail(static_cast<ferrule_status>(status.code()), nullptr, status.message().c_str());
  } catch (const std::invalid_argument& error) {
    return fail(FERRULE_INVALID_ARGUMENT, function, error.what());
  } catch (const std::bad_alloc&) {
    return fail(FERRULE_OUT_OF_MEMORY, function, "out of memory");
  } catch (const std::exception& error) {
    return fail(FERRULE_FAILED, function, error.what());
  } catch (...) {
    return fail(FERRULE_FAILED, function, "the caller's threads threw an exception");
  }
}

class CallersContext final : Threads {
 public:
  explicit CallersContext(const ferrule_context* context);
  CallersContext(const CallersContext&) = delete;
  CallersContext& operator=(const CallersContext&) = delete;

  const Context& get() const { return context_; }

 private:
  int count() const override { return threads_->count; }
  void run(int workers, Worker worker, void* state) const override {
    threads_->run(threads_->pool, workers, worker, state);
  }

  const ferrule_threads* threads_ = nullptr;
  Context context_;
};

template <class Op>
ferrule_status run_op(const char* name, const ferrule_context* context, const Op& op) noexcept {
  return guarded(name, [&] { return op(CallersContext(context).get()); });
}

}  // namespace ferrule::c

// With the parameter's own name, for the message.
#define FERRULE_VIEW(tensor) ::ferrule::c::view(#tensor, tensor)
#define FERRULE_OPTIONAL(tensor) ::ferrule::c::optional_view(#tensor, tensor)
