#include "runtime/openmp_threads.h"

// GCC's omp.h is closed to clang-tidy, and this is all that is needed of it.
extern "C" int omp_get_max_threads();

namespace ferrule {
namespace {

class OpenMpThreads final : public Threads {
 public:
  int count() const override { return omp_get_max_threads(); }

  void run(int workers, Worker worker, void* state) const override {
#pragma omp parallel num_threads(workers)
    worker(state);
  }
};

}  // namespace

const Threads& openmp_threads() {
  static const OpenMpThreads threads;
  return threads;
}

}  // namespace ferrule
