#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "ferrule/export.h"
#include "ferrule/recording.h"
#include "ferrule/status.h"
#include "ferrule/threads.h"

namespace ferrule {

/// Supplies temporary memory on the tensors' device.
class FERRULE_API Allocator {
 public:
  virtual ~Allocator() = default;
  /// The memory must stay valid until the call's work on the stream is done. Null means out of memory.
  virtual void* allocate(std::size_t bytes) = 0;
};

/// Is told of each op that ran.
class FERRULE_API Tracer {
 public:
  virtual ~Tracer() = default;
  virtual void on_call(const char* op, const char* backend, const char* kernel) = 0;
};

/// Where and how ops run. The default uses the default stream, OpenMP, and no workspace.
struct Context {
  /// The device's stream: a `cudaStream_t`, a `sycl::queue*` or an `aclrtStream`.
  void* stream = nullptr;
  /// Null means OpenMP.
  const Threads* threads = nullptr;
  /// Temporary memory on the tensors' device; see `workspace_bytes`. One buffer serves all calls on a stream.
  std::span<std::byte> workspace = {};
  /// Asked for what `workspace` cannot hold.
  Allocator* allocator = nullptr;
  /// A back end to use in place of the device's own, such as "reference" or "cpu:portable".
  std::string_view backend = {};
  Tracer* tracer = nullptr;
  /// If set, ops are checked and appended here, and do not run.
  Recording* recording = nullptr;
  /// If set, ops are checked and raise this to the workspace that they need, and do not run.
  std::size_t* workspace_query = nullptr;
  /// A token's bits then do not depend on the rest of the batch. See docs/numerics.md.
  bool batch_invariant = false;
};

/// Finds the workspace that the ops in `calls(context)` need. Nothing runs.
template <class Calls>
Status workspace_bytes(Context context, std::size_t& bytes, const Calls& calls) {
  bytes = 0;
  context.workspace_query = &bytes;
  return calls(context);
}

}  // namespace ferrule
