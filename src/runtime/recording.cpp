#include "base/text.h"
#include "runtime/crew.h"
#include "runtime/openmp_threads.h"
#include "runtime/step.h"

namespace ferrule {
namespace {

template <class Entry>
Status run_steps(std::span<const Entry> entries, void* stream, const Threads* threads) {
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

}  // namespace

void Recording::Calls::append(Entry entry, const GraphApi* graphs_of_entry) {
  const int device_of_entry = entry.steps.back().queue.device;
  const bool is_alike = entries.empty() || (graphs == graphs_of_entry && device == device_of_entry);
  graphs = is_alike ? graphs_of_entry : nullptr;
  device = device_of_entry;
  is_all_cpu = is_all_cpu && std::string_view(entry.backend) == "cpu";
  pieces.clear();
  replays = 0;
  entries.push_back(std::move(entry));
}

void Recording::Calls::capture_graphs() {
  // A launch takes the host longer the larger its graph, so a short one goes first and keeps the device busy.
  constexpr size_t kLeadingCalls = 24;
  using Piece = std::span<const Entry>;
  const auto launch_all = [](const void* piece, void* stream) {
    return static_cast<bool>(run_steps(*static_cast<const Piece*>(piece), stream, nullptr));
  };
  const Piece all = entries;
  const size_t leading = all.size() > 4 * kLeadingCalls ? kLeadingCalls : 0;
  for (const Piece piece : {all.first(leading), all.subspan(leading)}) {
    if (piece.empty()) continue;
    pieces.emplace_back(graphs->capture(device, launch_all, &piece), graphs->release);
    if (pieces.back() == nullptr) return pieces.clear();
  }
}

Status Recording::Calls::run(const Context& context) {
  if (is_all_cpu && entries.size() > 1) {
    Status status;
    with_crew(context.threads != nullptr ? *context.threads : openmp_threads(),
              [&](const Threads& crew) { status = run_steps<Entry>(entries, nullptr, &crew); });
    return status;
  }
  const Queue queue{device, context.stream};
  const bool may_launch = graphs != nullptr && !graphs->is_capturing(queue);
  // The first replay loads the kernels, and may be the only one.
  if (may_launch && ++replays == 2) capture_graphs();
  if (!may_launch || pieces.empty()) return run_steps<Entry>(entries, context.stream, context.threads);
  for (const auto& piece : pieces) {
    if (ErrorText error = graphs->launch(piece.get(), queue)) return {StatusCode::kFailed, text("replay: ", error)};
  }
  return {};
}

Recording::Recording() : calls_(std::make_unique<Calls>()) {}
Recording::~Recording() = default;
Recording::Recording(Recording&&) noexcept = default;
Recording& Recording::operator=(Recording&&) noexcept = default;

Status Recording::replay(const Context& context) const {
  const std::lock_guard lock(calls_->mutex);
  Status status = calls_->run(context);
  if (!status || context.tracer == nullptr) return status;
  const std::string route = calls_->pieces.empty() ? "replay: " : "graph replay: ";
  for (const auto& entry : calls_->entries)
    context.tracer->on_call(entry.op, entry.backend, (route + entry.kernels).c_str());
  return status;
}

}  // namespace ferrule
