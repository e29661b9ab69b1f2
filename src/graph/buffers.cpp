#include "graph/buffers.h"

#include <algorithm>

namespace ferrule::graph {

Buffers::Buffers(const Ops& ops, const MemoryRoles& roles) {
  std::vector<MemoryRange> ranges(roles.inputs.begin(), roles.inputs.end());
  ranges.insert(ranges.end(), roles.temporaries.begin(), roles.temporaries.end());
  for (const Op& op : ops) {
    ranges.insert(ranges.end(), op.reads.begin(), op.reads.end());
    ranges.insert(ranges.end(), op.writes.begin(), op.writes.end());
  }
  std::erase_if(ranges, [](const MemoryRange& range) { return range.empty(); });
  std::ranges::sort(ranges, {}, &MemoryRange::begin);
  for (const MemoryRange& range : ranges) {
    if (buffers_.empty() || range.begin >= buffers_.back().range.end) buffers_.push_back({range});
    buffers_.back().range.end = std::max(buffers_.back().range.end, range.end);
  }

  for (const MemoryRange& range : roles.inputs) {
    if (!range.empty()) buffers_[find(range)].is_input = true;
  }
  for (const MemoryRange& range : roles.temporaries) {
    if (range.empty()) continue;
    Buffer& buffer = buffers_[find(range)];
    buffer.is_temporary |= !buffer.is_input && buffer.range.begin == range.begin && buffer.range.end == range.end;
  }
}

size_t Buffers::find(const MemoryRange& range) const {
  const auto end_of = [](const Buffer& buffer) { return buffer.range.end; };
  return std::ranges::upper_bound(buffers_, range.begin, {}, end_of) - buffers_.begin();
}

}  // namespace ferrule::graph
