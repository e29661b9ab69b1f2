// All ops start as hoisted. One that has to stay makes the buffers that it writes vary, which holds back their readers
// and their other writers in turn, until nothing changes.
#include <algorithm>

#include "graph/passes.h"

namespace ferrule::graph {

Ops hoist_constant_ops(Ops& ops, const Buffers& buffers) {
  std::vector<bool> varies(buffers.size());
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) varies[buffer] = buffers.is_input(buffer);
  std::vector<size_t> last_writer(buffers.size());
  for (size_t position = 0; position < ops.size(); ++position) {
    for (const MemoryRange& range : ops[position].writes) {
      const size_t buffer = buffers.find(range);
      last_writer[buffer] = position;
      // The caller may change what it can see.
      if (!buffers.is_temporary(buffer)) varies[buffer] = true;
    }
  }

  const auto is_varying = [&](const MemoryRange& range) -> bool { return varies[buffers.find(range)]; };
  std::vector<bool> stays(ops.size());
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (size_t position = 0; position < ops.size(); ++position) {
      const Op& op = ops[position];
      if (stays[position]) continue;
      stays[position] = op.has_side_effects || std::ranges::any_of(op.reads, is_varying) ||
                        std::ranges::any_of(op.writes, is_varying);
      if (!stays[position]) continue;
      has_changed = true;
      for (const MemoryRange& range : op.writes) varies[buffers.find(range)] = true;
      // The set-up part leaves only a buffer's last value, and this op needs an earlier one.
      for (const MemoryRange& range : op.reads) {
        if (last_writer[buffers.find(range)] > position) varies[buffers.find(range)] = true;
      }
    }
  }

  Ops hoisted;
  Ops rest;
  for (size_t position = 0; position < ops.size(); ++position) {
    (stays[position] ? rest : hoisted).push_back(std::move(ops[position]));
  }
  ops = std::move(rest);
  return hoisted;
}

}  // namespace ferrule::graph
