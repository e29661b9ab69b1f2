#include <algorithm>

#include "graph/passes.h"

namespace ferrule::graph {

void remove_dead_ops(Ops& ops, const Buffers& buffers) {
  std::vector<bool> is_read_later(buffers.size());
  const auto is_needed = [&](const MemoryRange& range) {
    const size_t buffer = buffers.find(range);
    return !buffers.is_temporary(buffer) || is_read_later[buffer];
  };
  Ops live;
  for (size_t position = ops.size(); position-- > 0;) {
    Op& op = ops[position];
    if (!op.has_side_effects && std::ranges::none_of(op.writes, is_needed)) continue;
    for (const MemoryRange& range : op.reads) is_read_later[buffers.find(range)] = true;
    live.push_back(std::move(op));
  }
  std::ranges::reverse(live);
  ops = std::move(live);
}

}  // namespace ferrule::graph
