#pragma once

#include "ferrule/export.h"

namespace ferrule {

/// The caller's thread pool. The library starts no threads of its own.
/// Each needs 1 MiB of stack, as does the caller's.
class FERRULE_API Threads {
 public:
  using Worker = void (*)(void* state);

  virtual ~Threads() = default;
  virtual int count() const = 0;
  /// Calls `worker(state)` on between 1 and `workers` threads, and returns when those calls have returned.
  /// Workers claim tasks from a shared counter, so fewer threads than asked for is never wrong.
  virtual void run(int workers, Worker worker, void* state) const = 0;
};

}  // namespace ferrule
