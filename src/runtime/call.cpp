#include "runtime/call.h"

#include <algorithm>
#include <iterator>

#include "base/text.h"
#include "runtime/layout.h"

namespace ferrule {
namespace {

uint8_t* aligned(void* address) {
  return reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(address), kScratchAlignment));
}

}  // namespace

Call::Call(const Context& context, const char* op, Device device)
    : context_(context), op_(op), status_(find_target(context, device, target_)) {
  if (status_) status_ = check_has_op(device.type, op);
  if (context.recording == nullptr) return;
  recorded_ = std::make_unique<graph::Op>();
  recorded_->device = device;
}

void Call::reads(const TensorView& tensor) {
  if (recorded_) recorded_->reads.push_back(memory_of(tensor));
}

void Call::writes(const TensorView& tensor) {
  if (recorded_) recorded_->writes.push_back(memory_of(tensor));
}

Rows Call::input(const TensorView& tensor, RowNeeds needs) { return rows_of(tensor, needs, true); }

Rows Call::output(const TensorView& tensor, RowNeeds needs) { return rows_of(tensor, needs, false); }

Rows Call::updated(const TensorView& tensor) {
  writes(tensor);
  const Rows rows = input(tensor);
  if (rows.exists() && !rows_in_place(tensor)) after_.push_back(keep(target_, copy_args(tensor, rows.data, false)));
  return rows;
}

const void* Call::contiguous_input(const TensorView& tensor) {
  reads(tensor);
  return tensor.element_count() == 0 || is_contiguous(tensor) ? tensor.data() : stage(tensor, true);
}

Rows Call::rows_of(const TensorView& tensor, RowNeeds needs, bool is_input) {
  is_input ? reads(tensor) : writes(tensor);
  if (tensor.element_count() == 0) return Rows::dense(nullptr, tensor.dtype(), 0, tensor.size(-1));
  const std::optional<Rows> rows = rows_in_place(tensor);
  if (rows && !needs.copied && rows->aligned_to(needs.alignment) && (!needs.contiguous || is_contiguous(tensor)))
    return *rows;
  const int64_t width = tensor.size(-1);
  return Rows::dense(stage(tensor, is_input), tensor.dtype(), tensor.element_count() / width, width);
}

Rows Call::temporary(DType dtype, int64_t count, int64_t width) {
  return Rows::dense(take_workspace(count * width * size_of(dtype)), dtype, count, width);
}

uint8_t* Call::stage(const TensorView& tensor, bool is_input) {
  uint8_t* dense = take_workspace(tensor.element_count() * size_of(tensor.dtype()));
  (is_input ? before_ : after_).push_back(keep(target_, copy_args(tensor, dense, is_input)));
  return dense;
}

WeightRows Call::in_readable_layout(const WeightRows& weight) {
  if (!status_ || weight.layout == WeightLayout::kGguf || weight.layout == target_.backend->packed_layout) {
    return weight;
  }
  // Only the CPU has a layout of its own, so the bytes are in host memory.
  Target cpu;
  status_ = find_target({.threads = context_.threads}, Device{}, cpu);
  const Rows& bytes = weight.bytes;
  WeightRows plain = weight;
  plain.bytes = temporary(bytes.dtype, bytes.count, bytes.width);
  plain.layout = WeightLayout::kGguf;
  before_.push_back(keep(cpu, RepackArgs{plain.bytes, plain.layout, weight}));
  return plain;
}

Step Call::prepare(const Target& target, int args_kind, const void* args) {
  if (!status_) return {};
  Step step{{}, target.queue, {}, args_kind};
  if (context_.allocator == nullptr && context_.workspace_query == nullptr) {
    const size_t room = context_.workspace.size();
    step.queue.scratch_limit = room - min_of(workspace_taken_ + kScratchAlignment - 1, room);
  }
  step.kernel = target.backend->choose(args_kind, args, step.queue);
  if (step.kernel.run == nullptr) {
    // A back end may give the reason in place of a name.
    const std::string reason = step.kernel.name != nullptr ? text(": ", step.kernel.name) : "";
    status_ = {StatusCode::kNoKernel, text("the ", target.name, " back end has no kernel for these arguments", reason)};
  }
  step.queue.scratch = take_workspace(step.kernel.scratch_bytes);
  step.queue.scratch_limit = step.kernel.scratch_bytes;  // As the kernel runs, this is all that it has.
  return step;
}

uint8_t* Call::take_workspace(size_t bytes) {
  if (bytes == 0 || !status_) return nullptr;
  const size_t start = workspace_taken_;
  const size_t padded = bytes + kScratchAlignment - 1;  // The caller's memory may have any alignment.
  workspace_taken_ += padded;
  if (context_.workspace_query != nullptr) return nullptr;
  if (workspace_taken_ <= context_.workspace.size()) return aligned(&context_.workspace[start]);
  void* memory = context_.allocator != nullptr ? context_.allocator->allocate(padded) : nullptr;
  workspace_is_short_ |= memory == nullptr;
  return aligned(memory);
}

Status Call::run(int args_kind, const void* args, size_t args_bytes) {
  Step main = prepare(target_, args_kind, args);
  if (!status_) return error(status_);
  if (context_.workspace_query != nullptr) {
    *context_.workspace_query = max_of(*context_.workspace_query, workspace_taken_);
    return {};
  }
  if (workspace_is_short_) {
    return error({StatusCode::kInvalidArgument,
                  text("workspace must have ", workspace_taken_, " bytes, got ", context_.workspace.size())});
  }
  if (!recorded_) return execute(main, args);
  main.keep_args(args, args_bytes);
  record(std::move(main));
  return {};
}

Status Call::run_nothing() {
  if (!status_) return error(status_);
  const bool runs = context_.workspace_query == nullptr && context_.recording == nullptr;
  if (runs && context_.tracer != nullptr) context_.tracer->on_call(op_, target_.name, "empty");
  return {};
}

void Call::record(Step main) {
  graph::Op& op = *recorded_;
  op.name = op_;
  op.backend = target_.name;
  op.kernels = kernel_names(main);
  op.choice = {std::string(context_.backend), context_.batch_invariant};
  op.graphs = target_.backend->graphs;
  op.steps = std::move(before_);
  op.steps.push_back(std::move(main));
  std::ranges::move(after_, std::back_inserter(op.steps));
  RecordingAccess::append(*context_.recording, std::move(op));
}

Status Call::execute(const Step& main, const void* args) const {
  ErrorText failure = nullptr;
  const auto run_step = [&](const Step& step, const void* step_args) {
    if (failure == nullptr) failure = step.kernel.run(step_args, step.queue);
  };
  for (const Step& step : before_) run_step(step, step.args.data());
  run_step(main, args);
  for (const Step& step : after_) run_step(step, step.args.data());
  if (failure != nullptr) return error({StatusCode::kFailed, failure});
  if (context_.tracer != nullptr) context_.tracer->on_call(op_, target_.name, kernel_names(main).c_str());
  return {};
}

std::string Call::kernel_names(const Step& main) const {
  std::string names = route_ != nullptr ? std::string(route_) + ": " : "";
  for (const Step& step : before_) names.append(step.kernel.name).append(" + ");
  names += main.kernel.name;
  for (const Step& step : after_) names.append(" + ").append(step.kernel.name);
  return names + " (" + target_.backend->variant + ")";
}

Status Call::error(const Status& cause) const { return {cause.code(), text(op_, ": ", cause.message())}; }

}  // namespace ferrule
