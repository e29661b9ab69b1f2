// The interface between the core and a back end. GPU modules cross it too, so it holds plain data only.
#pragma once

#include <cstddef>
#include <type_traits>

#include "ferrule/threads.h"
#include "kernel/args.h"

namespace ferrule {

/// Raise this with any change to this file or to an argument struct: the loader refuses a module of another version.
inline constexpr int kModuleVersion = 10;

inline constexpr size_t kScratchAlignment = 256;

/// Null on success. Otherwise a message, valid until the thread's next call into the same back end.
using ErrorText = const char*;

/// Where a kernel runs.
struct Queue {
  int device = 0;
  void* stream = nullptr;
  const Threads* threads = nullptr;
  uint8_t* scratch = nullptr;       // The `scratch_bytes` that the kernel asked for, with any contents.
  bool host_tensors = false;        // A GPU back end was asked to run CPU tensors.
  size_t scratch_limit = SIZE_MAX;  // The most that the caller can give, or has given once the kernel runs.
  bool is_batch_invariant = false;  // See `Context`.
};

struct Kernel {
  const char* name = nullptr;                                        // With no kernel, it may say why.
  ErrorText (*run)(const void* args, const Queue& queue) = nullptr;  // Null if the back end has no kernel.
  size_t scratch_bytes = 0;
};

/// Many launches as one.
struct GraphApi {
  /// Launches kernels on the stream, and says whether it succeeded.
  using Work = bool (*)(const void* state, void* stream);

  /// Null if the work cannot be made a graph.
  void* (*capture)(int device, Work work, const void* state);
  /// The caller is making a graph of its own, which cannot launch another.
  bool (*is_capturing)(const Queue& queue);
  ErrorText (*launch)(void* graph, const Queue& queue);
  void (*release)(void* graph);
};

/// One build of a back end's kernels: an instruction set, or a sub-group width.
struct Backend {
  const char* variant;
  WeightLayout packed_layout;
  /// Why it cannot run there, or null.
  ErrorText (*problem)(const Queue& queue);
  Kernel (*choose)(int args_kind, const void* args, const Queue& queue);
  const GraphApi* graphs = nullptr;
};

/// Device memory, for programs with no framework to manage it. Copies wait for the default stream.
struct DeviceApi {
  int (*count)();
  const char* (*describe)(int device);
  ErrorText (*allocate)(int device, size_t bytes, void** memory);
  void (*release)(int device, void* memory);
  ErrorText (*copy)(int device, void* to, const void* from, size_t bytes);
};

/// What a GPU module's entry point, `ferrule_module`, returns.
struct Module {
  int version;
  int backend_count;
  const Backend* backends;  // The first that can run is the default.
  const DeviceApi* devices;
};

template <class Args, class... Listed>
constexpr int position_in(TypeList<Listed...> /*list*/) {
  int position = 0;
  const bool found = ((std::is_same_v<Args, Listed> || (++position, false)) || ...);
  return found ? position : -1;
}

template <class Args>
inline constexpr int kArgsKind = position_in<Args>(AllArgs{});

}  // namespace ferrule
