#include "runtime/openmp_threads.h"

#include <pthread.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <thread>
#include <vector>

#include "ferrule/cpu_quota.h"

// GCC's omp.h is closed to clang-tidy, and this is all that is needed of it.
extern "C" int omp_get_max_threads();
extern "C" int omp_pause_resource_all(int kind);

namespace ferrule {
namespace {

constexpr int kSoftPause = 1;

// After a fork, GCC's runtime would wait for threads that the child does not have. Ended before it, they start anew on
// both sides. PyTorch's threads are the same ones.
[[maybe_unused]] const int kForkHandler = pthread_atfork([] { omp_pause_resource_all(kSoftPause); }, nullptr, nullptr);

class OpenMpThreads final : public Threads {
 public:
  int count() const override {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): read once, as OpenMP itself does.
    static const int most = std::getenv("OMP_NUM_THREADS") != nullptr ? INT_MAX : cpu_quota().value_or(INT_MAX);
    return std::min(omp_get_max_threads(), most);
  }

  void run(int workers, Worker worker, void* state) const override {
#ifdef __SANITIZE_THREAD__  // It cannot see the barriers of GCC's runtime.
    std::vector<std::jthread> threads(workers);
    for (std::jthread& thread : threads) thread = std::jthread(worker, state);
#else
#pragma omp parallel num_threads(workers)
    worker(state);
#endif
  }
};

}  // namespace

const Threads& openmp_threads() {
  static const OpenMpThreads threads;
  return threads;
}

}  // namespace ferrule
