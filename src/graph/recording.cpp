#include "ferrule/recording.h"

#include <algorithm>
#include <iterator>
#include <mutex>

#include "base/text.h"
#include "graph/executor.h"
#include "graph/passes.h"
#include "runtime/layout.h"

namespace ferrule {
namespace {

bool is_foreign(const graph::Op& op) { return op.foreign_id.has_value(); }

bool differs_in_capacity_alone(const MovedTensor& moved) {
  const auto& [from, to] = moved;
  if ((from.rank() != 2 && from.rank() != 4) || to.rank() != from.rank()) return false;
  Dims shape = to.shape();
  shape[from.rank() / 2] = from.size(from.rank() / 2);
  return shape == from.shape() && from.dtype() == to.dtype() && from.device() == to.device() && is_contiguous(from) &&
         is_contiguous(to) && to.element_count() > 0 && to.size(from.rank() / 2) <= AttentionArgs::kMaxCapacity;
}

}  // namespace

struct Recording::State {
  graph::Ops ops;
  size_t setup_size = 0;
  bool has_foreign_ops = false;  // Among those of every replay.
  bool is_set_up = false;
  graph::Replayer replayer;
  std::mutex mutex;

  void start_over(size_t new_setup_size) {
    setup_size = new_setup_size;
    is_set_up = false;
    replayer = {};
  }

  Status resume(const Context& context, size_t& position) {
    const bool is_setup = position < setup_size;
    const bool is_whole = position == setup_size && !has_foreign_ops;
    std::span<const graph::Op> run = std::span(ops).first(is_setup ? setup_size : ops.size()).subspan(position);
    if (!is_whole) run = run.first(std::ranges::find_if(run, is_foreign) - run.begin());
    Status status = is_whole ? replayer.run(run, context) : graph::run_ops(run, context);
    if (!status) return status;
    position += run.size();
    if (context.tracer == nullptr) return status;
    const std::string route = is_setup ? "replay: set-up: " : (replayer.has_graph() ? "graph replay: " : "replay: ");
    for (const graph::Op& op : run) {
      context.tracer->on_call(op.name.c_str(), op.backend.c_str(), (route + op.kernels).c_str());
    }
    return status;
  }
};

void RecordingAccess::append(Recording& recording, graph::Op op) {
  Recording::State& state = *recording.state_;
  const auto is_empty = [](const MemoryRange& range) { return range.empty(); };
  std::erase_if(op.reads, is_empty);
  std::erase_if(op.writes, is_empty);
  // The new op may change what the set-up part reads, so that part runs in every replay again.
  state.has_foreign_ops |=
      is_foreign(op) || std::ranges::any_of(std::span(state.ops).first(state.setup_size), is_foreign);
  state.start_over(0);
  state.ops.push_back(std::move(op));
}

graph::Ops RecordingAccess::take_ops(Recording recording) { return std::move(recording.state_->ops); }

Recording::Recording() : state_(std::make_unique<State>()) {}
Recording::~Recording() = default;
Recording::Recording(Recording&&) noexcept = default;
Recording& Recording::operator=(Recording&&) noexcept = default;

size_t Recording::size() const { return state_->ops.size(); }
const RecordedOp& Recording::operator[](size_t position) const { return state_->ops[position]; }
size_t Recording::setup_size() const { return state_->setup_size; }

bool Recording::has_device_graph() const {
  const std::lock_guard lock(state_->mutex);
  return state_->replayer.has_graph();
}

void Recording::append_foreign(RecordedOp op) {
  op.foreign_id = op.foreign_id.value_or(0);
  RecordingAccess::append(*this, {std::move(op)});
}

void Recording::optimize(const Context& context, const MemoryRoles& roles) {
  const std::lock_guard lock(state_->mutex);
  graph::Ops ops = state_->ops;  // A copy, so that the recording stays whole if memory runs out.
  const graph::Buffers buffers(ops, roles);
  graph::remove_dead_ops(ops, buffers);
  graph::Ops all = graph::hoist_constant_ops(ops, buffers);
  graph::fuse_glu(ops, buffers, context);
  graph::fuse_epilogues(ops, context);
  graph::fuse_sibling_products(ops, context);
  graph::fuse_add_rms_norm(ops, context);
  graph::fuse_prologues(ops, context);
  graph::fuse_head_norms(ops, context);

  const size_t hoisted = all.size();
  std::ranges::move(ops, std::back_inserter(all));
  state_->has_foreign_ops = std::ranges::any_of(std::span(all).subspan(hoisted), is_foreign);
  state_->ops = std::move(all);
  state_->start_over(hoisted);
}

bool Recording::move_caches(const Context& context, std::span<const MovedTensor> moves) {
  const std::lock_guard lock(state_->mutex);
  graph::Ops ops = state_->ops;
  if (!std::ranges::all_of(moves, differs_in_capacity_alone) || !graph::move_caches(ops, moves, context)) return false;
  state_->ops = std::move(ops);
  state_->start_over(state_->setup_size);
  return true;
}

Status Recording::resume(const Context& context, size_t& position) const {
  const std::lock_guard lock(state_->mutex);
  if (position <= size()) return state_->resume(context, position);
  return {StatusCode::kInvalidArgument, text("resume: position must be at most ", size(), ", got ", position)};
}

Status Recording::replay(const Context& context) const {
  const std::lock_guard lock(state_->mutex);
  const std::span<const graph::Op> setup = std::span(state_->ops).first(setup_size());
  if (state_->has_foreign_ops || (!state_->is_set_up && std::ranges::any_of(setup, is_foreign))) {
    return {StatusCode::kInvalidArgument, "replay: a recording with foreign ops must be run with resume"};
  }
  size_t position = state_->is_set_up ? setup.size() : 0;
  if (position < setup.size()) {
    if (Status status = state_->resume(context, position); !status) return status;
    state_->is_set_up = !graph::is_captured(setup, context);
  }
  return state_->resume(context, position);
}

}  // namespace ferrule
