#include "base/text.h"
#include "runtime/openmp_threads.h"
#include "runtime/step.h"

namespace ferrule {

void Recording::Calls::append(Entry entry, const GraphApi* graphs_of_entry) {
  const int device_of_entry = entry.steps.back().queue.device;
  const bool is_alike = entries.empty() || (graphs == graphs_of_entry && device == device_of_entry);
  graphs = is_alike ? graphs_of_entry : nullptr;
  device = device_of_entry;
  graph.reset();
  replays = 0;
  entries.push_back(std::move(entry));
}

Status Recording::Calls::run_steps(void* stream, const Threads* threads) const {
  for (const Entry& entry : entries) {
    for (const Step& step : entry.steps) {
      Queue queue = step.queue;
      queue.stream = stream;
      queue.threads = threads != nullptr ? threads : &openmp_threads();
      if (ErrorText error = step.kernel.run(step.args.data(), queue))
        return {StatusCode::kFailed, text(entry.op, ": ", error)};
    }
  }
  return {};
}

Status Recording::Calls::run(const Context& context) {
  const Queue queue{device, context.stream};
  if (graphs == nullptr || graphs->is_capturing(queue)) return run_steps(context.stream, context.threads);
  // The first replay loads the kernels, and may be the only one.
  if (++replays == 2) {
    const auto launch_all = [](const void* calls, void* stream) {
      return static_cast<bool>(static_cast<const Calls*>(calls)->run_steps(stream, nullptr));
    };
    graph = {graphs->capture(device, launch_all, this), graphs->release};
  }
  if (graph == nullptr) return run_steps(context.stream, context.threads);
  const ErrorText error = graphs->launch(graph.get(), queue);
  return error == nullptr ? Status{} : Status{StatusCode::kFailed, text("replay: ", error)};
}

Recording::Recording() : calls_(std::make_unique<Calls>()) {}
Recording::~Recording() = default;
Recording::Recording(Recording&&) noexcept = default;
Recording& Recording::operator=(Recording&&) noexcept = default;

Status Recording::replay(const Context& context) const {
  const std::lock_guard lock(calls_->mutex);
  Status status = calls_->run(context);
  if (!status || context.tracer == nullptr) return status;
  const std::string route = calls_->graph != nullptr ? "graph replay: " : "replay: ";
  for (const auto& entry : calls_->entries)
    context.tracer->on_call(entry.op, entry.backend, (route + entry.kernels).c_str());
  return status;
}

}  // namespace ferrule
