#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ferrule/export.h"
#include "ferrule/status.h"
#include "ferrule/tensor.h"

namespace ferrule {

struct Context;

/// A range of addresses on any device. That of a strided tensor runs from its first byte to its last.
struct MemoryRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  static MemoryRange of(const void* data, std::size_t bytes) {
    return {reinterpret_cast<std::uintptr_t>(data), reinterpret_cast<std::uintptr_t>(data) + bytes};
  }
  bool empty() const { return begin == end; }
  bool overlaps(const MemoryRange& other) const {
    return begin < other.end && other.begin < end && !empty() && !other.empty();
  }
};

/// One op of a recording.
struct RecordedOp {
  std::string name = {};
  std::string backend = {};
  std::string kernels = {};
  /// Memory that an op updates in place is in both.
  std::vector<MemoryRange> reads = {};
  std::vector<MemoryRange> writes = {};
  /// Set for a foreign op, which the caller runs itself. The number is the caller's own.
  std::optional<std::int64_t> foreign_id = {};
  /// As a random op has. Such an op is neither removed nor hoisted.
  bool has_side_effects = false;
};

/// What `optimize` may assume. All other memory is constant, unless a recorded op writes it.
struct MemoryRoles {
  /// The caller changes it between replays.
  std::span<const MemoryRange> inputs = {};
  /// Only the recorded ops use it, and they need nothing that an earlier replay left there.
  std::span<const MemoryRange> temporaries = {};
};

/// A cache [B, heads, capacity, D], or a mask of keys [B, capacity], and the tensor that takes its place. Both are
/// contiguous, and differ only in their capacity.
struct MovedTensor {
  TensorView from;
  TensorView to;
};

/// Ops kept for later. They hold the addresses of their tensors and workspace, and read the contents on replay.
class FERRULE_API Recording {
 public:
  Recording();
  ~Recording();
  Recording(Recording&&) noexcept;
  Recording& operator=(Recording&&) noexcept;

  /// Runs the ops in order on the context's stream and threads, with no argument checks or choice of kernels.
  /// On CUDA, the second and later replays launch one graph. It refuses a recording that has foreign ops.
  Status replay(const Context& context) const;

  /// Removes dead ops, moves constant ones to the set-up part, and fuses. Fused ops take the context's workspace.
  void optimize(const Context& context, const MemoryRoles& roles);

  /// Makes the ops use other caches, as when those grow. The caller copies the contents. False, with nothing changed,
  /// unless only attention with `lengths` and the ops that write a cache use them.
  bool move_caches(const Context& context, std::span<const MovedTensor> moves);

  /// Appends an op that the caller runs itself. It must have a `foreign_id`.
  void append_foreign(RecordedOp op);

  std::size_t size() const;
  const RecordedOp& operator[](std::size_t position) const;
  /// The ops before this position are the set-up part, which runs once before the first replay.
  std::size_t setup_size() const;

  /// Runs ops from `position` on, and leaves it at the next foreign op, the end of the set-up part, or `size()`.
  /// The caller runs a foreign op, steps over it and resumes. It also sees to it that the set-up part runs once.
  Status resume(const Context& context, std::size_t& position) const;

  /// Whether replays launch a CUDA graph by now.
  bool has_device_graph() const;

 private:
  friend struct RecordingAccess;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ferrule
