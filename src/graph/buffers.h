#pragma once

#include <vector>

#include "graph/op.h"

namespace ferrule::graph {

/// A recording's memory, with overlapping ranges merged into numbered buffers. Passes follow whole buffers and never
/// assume that a write covers one, which keeps them right for strided views and partial writes.
class Buffers {
 public:
  Buffers(const Ops& ops, const MemoryRoles& roles);

  size_t size() const { return buffers_.size(); }
  /// The buffer that holds a range of one of the ops.
  size_t find(const MemoryRange& range) const;
  bool is_input(size_t buffer) const { return buffers_[buffer].is_input; }
  bool is_temporary(size_t buffer) const { return buffers_[buffer].is_temporary; }

 private:
  struct Buffer {
    MemoryRange range;
    bool is_input = false;
    bool is_temporary = false;
  };
  std::vector<Buffer> buffers_;  // By address.
};

}  // namespace ferrule::graph
