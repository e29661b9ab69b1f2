#include "runtime/openmp_threads.h"

#include <omp.h>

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
