#include "base/text.h"
#include "runtime/openmp_threads.h"
#include "runtime/step.h"

namespace ferrule {

Recording::Recording() : calls_(std::make_unique<Calls>()) {}
Recording::~Recording() = default;
Recording::Recording(Recording&&) noexcept = default;
Recording& Recording::operator=(Recording&&) noexcept = default;

Status Recording::replay(const Context& context) const {
  for (const auto& [op, step] : calls_->entries) {
    Queue queue = step.queue;
    queue.stream = context.stream;
    queue.threads = context.threads != nullptr ? context.threads : &openmp_threads();
    if (ErrorText error = step.kernel.run(step.args.data(), queue)) return {StatusCode::kFailed, text(op, ": ", error)};
  }
  return {};
}

}  // namespace ferrule
