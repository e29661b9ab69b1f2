// Runs lowered ops: on the CPU in one parallel region, and on CUDA as graphs.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ferrule/context.h"
#include "graph/op.h"

namespace ferrule::graph {

/// None of the ops may be foreign.
Status run_ops(std::span<const Op> ops, const Context& context);

/// Whether the caller is capturing the context's stream in a graph of its own, so that the ops would not run now.
bool is_captured(std::span<const Op> ops, const Context& context);

/// Runs the same ops again and again, from the second time on as a graph if their device has graphs.
class Replayer {
 public:
  Status run(std::span<const Op> ops, const Context& context);
  bool has_graph() const { return !pieces_.empty(); }

 private:
  void capture(std::span<const Op> ops);

  int64_t runs_ = 0;
  std::vector<std::unique_ptr<void, void (*)(void*)>> pieces_;  // Graphs, to be launched in turn.
};

}  // namespace ferrule::graph
