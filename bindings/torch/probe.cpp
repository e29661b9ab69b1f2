#include "ferrule/probe.h"

#include <stdexcept>

#include "bindings/torch/define.h"
#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void read_probe(const Tensor& checksum, const Tensor& bytes) {
  const Scope scope("read_probe", bytes, false);
  const Status status = ferrule::read_probe(scope.context(), view(checksum), view(bytes));
  if (!status) throw std::runtime_error(status.message());
}

// Apart from the ops, since it serves `ferrule bench` alone.
[[maybe_unused]] const bool kIsDefined = [] {
  define<read_probe>("read_probe(Tensor(a!) checksum, Tensor bytes) -> ()", "ferrule_bench");
  return true;
}();

}  // namespace
}  // namespace ferrule::pytorch
