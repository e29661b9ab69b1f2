#include "graph/executor.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/openmp_threads.h"
#include "runtime/parallel_region.h"

namespace ferrule::graph {
namespace {

Status run_steps(std::span<const Op> ops, void* stream, const Threads& threads) {
  for (const Op& op : ops) {
    for (const Step& step : op.steps) {
      Queue queue = step.queue;
      queue.stream = stream;
      queue.threads = &threads;
      if (ErrorText error = step.kernel.run(step.args.data(), queue)) {
        return {StatusCode::kFailed, text(op.name, ": ", error)};
      }
    }
  }
  return {};
}

int device_of(const Op& op) { return op.steps.back().queue.device; }

}  // namespace

Status run_ops(std::span<const Op> ops, const Context& context) {
  const Threads& pool = context.threads != nullptr ? *context.threads : openmp_threads();
  const auto is_on_cpu = [](const Op& op) { return op.backend == std::string_view("cpu"); };
  if (ops.size() < 2 || !std::ranges::all_of(ops, is_on_cpu)) return run_steps(ops, context.stream, pool);
  Status status;
  in_parallel_region(pool, [&](const Threads& region) { status = run_steps(ops, nullptr, region); });
  return status;
}

bool is_captured(std::span<const Op> ops, const Context& context) {
  return !ops.empty() && ops[0].graphs != nullptr && ops[0].graphs->is_capturing({device_of(ops[0]), context.stream});
}

void Replayer::capture(std::span<const Op> ops) {
  const GraphApi* graphs = ops[0].graphs;
  const int device = device_of(ops[0]);
  if (std::ranges::any_of(ops, [&](const Op& op) { return op.graphs != graphs || device_of(op) != device; })) return;

  // A launch takes the host longer the larger its graph, so a short one goes first and keeps the device busy.
  constexpr size_t kLeadingOps = 24;
  using Piece = std::span<const Op>;
  const auto launch_all = [](const void* piece, void* stream) {
    return static_cast<bool>(run_steps(*static_cast<const Piece*>(piece), stream, openmp_threads()));
  };
  const size_t leading = ops.size() > 4 * kLeadingOps ? kLeadingOps : 0;
  for (const Piece piece : {ops.first(leading), ops.subspan(leading)}) {
    if (piece.empty()) continue;
    pieces_.emplace_back(graphs->capture(device, launch_all, &piece), graphs->release);
    if (pieces_.back() == nullptr) return pieces_.clear();
  }
}

Status Replayer::run(std::span<const Op> ops, const Context& context) {
  if (ops.empty() || ops[0].graphs == nullptr || is_captured(ops, context)) return run_ops(ops, context);
  // The first run loads the kernels, and may be the only one.
  if (++runs_ == 2) capture(ops);
  if (pieces_.empty()) return run_ops(ops, context);
  for (const auto& piece : pieces_) {
    if (ErrorText error = ops[0].graphs->launch(piece.get(), {device_of(ops[0]), context.stream})) {
      return {StatusCode::kFailed, text("replay: ", error)};
    }
  }
  return {};
}

}  // namespace ferrule::graph
