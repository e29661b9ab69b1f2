#include "runtime/parallel_region.h"

#include <atomic>
#include <cstddef>
#include <exception>
#include <thread>

namespace ferrule {
namespace {

// Some tens of microseconds. After that, the awaited thread may be waiting for this core.
constexpr int kSpinsBeforeYield = 1024;
constexpr size_t kCacheLine = 64;

template <class Condition>
void await(const Condition& is_met) {
  for (int spins = 0; !is_met(); ++spins) {
    if (spins == kSpinsBeforeYield) {
      std::this_thread::yield();
      spins = 0;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

class ParallelRegion final : public Threads {
 public:
  ParallelRegion(int count, const std::function<void(const Threads&)>& work) : count_(count), work_(work) {}

  int count() const override { return count_; }

  void run(int workers, Worker worker, void* state) const override {
    job_.worker = worker;
    job_.state = state;
    job_.finished.store(0, std::memory_order_relaxed);
    job_.seats.store(workers - 1, std::memory_order_release);
    worker(state);
    const int joined = workers - 1 - job_.seats.exchange(0, std::memory_order_relaxed);
    await([&] { return job_.finished.load(std::memory_order_acquire) == joined; });
  }

  /// The first thread leads, so the work also ends in a pool that calls its workers one after the other.
  void enter() { has_leader_.exchange(true) ? help() : lead(); }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr int kDismissed = -1;

  struct alignas(kCacheLine) Job {
    std::atomic<int> seats = 0;  // How many more may join. The leader waits for each that takes one.
    std::atomic<int> finished = 0;
    Worker worker = nullptr;
    void* state = nullptr;
  };

  void lead() {
    try {
      work_(*this);
    } catch (...) {
      error_ = std::current_exception();
    }
    job_.seats.store(kDismissed, std::memory_order_relaxed);
  }

  void help() const {
    for (int seats = 0;;) {
      await([&] {
        seats = job_.seats.load(std::memory_order_relaxed);
        return seats != 0;
      });
      if (seats == kDismissed) return;
      if (!job_.seats.compare_exchange_weak(seats, seats - 1, std::memory_order_acquire)) continue;
      job_.worker(job_.state);
      job_.finished.fetch_add(1, std::memory_order_release);
    }
  }

  mutable Job job_;
  int count_;
  const std::function<void(const Threads&)>& work_;
  std::atomic<bool> has_leader_ = false;
  std::exception_ptr error_;
};

}  // namespace

void in_parallel_region(const Threads& pool, const std::function<void(const Threads& region)>& work) {
  const int count = pool.count();
  if (count <= 1) return work(pool);
  ParallelRegion region(count, work);
  pool.run(count, [](void* state) { static_cast<ParallelRegion*>(state)->enter(); }, &region);
  region.rethrow();
}

}  // namespace ferrule
