#include "backends/cpu/parallel.h"

#include <atomic>

namespace ferrule::cpu {
namespace {

// About 4 us of work, twice what it takes to wake a spinning thread.
constexpr int64_t kLeastCostPerThread = int64_t{48} << 10;

struct Schedule {
  std::atomic<int64_t> next;
  int64_t count;
  int64_t least_range;
  int64_t workers;
  RangeWork work;
  const void* state;
};

// Ranges shrink towards the end: long ones keep the prefetchers busy, and short ones even out a slow thread.
void claim_ranges(void* state) {
  auto& schedule = *static_cast<Schedule*>(state);
  int64_t begin = schedule.next.load(std::memory_order_relaxed);
  while (begin < schedule.count) {
    const int64_t share = max_of((schedule.count - begin) / (2 * schedule.workers), schedule.least_range);
    const int64_t end = min_of(begin + share, schedule.count);
    if (!schedule.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
    schedule.work(schedule.state, begin, end);
    begin = end;
  }
}

}  // namespace

void run_ranges(const Queue& queue, int64_t count, int64_t cost_each, RangeWork work, const void* state) {
  const int64_t items_per_thread = ceil_div(kLeastCostPerThread, max_of<int64_t>(cost_each, 1));
  int64_t workers = count / items_per_thread;
  if (workers > 1) workers = min_of<int64_t>(workers, queue.threads->count());
  if (workers <= 1) return work(state, 0, count);
  Schedule schedule{0, count, ceil_div(items_per_thread, 2), workers, work, state};
  queue.threads->run(static_cast<int>(workers), claim_ranges, &schedule);
}

}  // namespace ferrule::cpu
