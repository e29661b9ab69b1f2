#pragma once

#include <torch/csrc/stable/library.h>

#include <array>
#include <vector>

#include "bindings/torch/recorder.h"
#include "ferrule/context.h"

namespace ferrule::pytorch {

/// One op's `Context`, made of PyTorch's current stream, threads and allocator.
class Scope final : Allocator, Tracer {
 public:
  Scope(const char* op, const Tensor& on_device, bool has_native_form = true);

  const Context& context() const { return context_; }

  /// Ops go to the recorder, which also keeps their workspace. The constructor joins the thread's own, if any.
  void join(Recorder& recorder);

  /// Raises the call's error, if any. If the device has no kernel, calls `ferrule_native::<op>(reason, args...)`.
  template <class... Args>
  void finish(const Status& status, const Args&... args) const {
    if (status && !only_checks()) return;
    std::array stack{torch::stable::detail::from(reason_for_fallback(status)), torch::stable::detail::from(args)...};
    call_native(stack.data());
  }

 private:
  void* allocate(std::size_t bytes) override;
  void on_call(const char* op, const char* backend, const char* kernel) override;
  bool only_checks() const { return context_.workspace_query != nullptr; }
  static std::string reason_for_fallback(const Status& status);
  void call_native(StableIValue* stack) const;

  const char* op_;
  const Tensor& on_device_;
  Recorder* recorder_ = nullptr;
  Context context_;
  std::size_t unused_workspace_bytes_ = 0;
  std::vector<Tensor> temporaries_;  // PyTorch's allocators keep freed memory for the stream that last used it.
};

}  // namespace ferrule::pytorch
