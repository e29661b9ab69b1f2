#include "ferrule/probe.h"

#include "bindings/torch/scope.h"

namespace ferrule::pytorch {
namespace {

void read_probe(const Tensor& checksum, const Tensor& bytes) {
  const Scope scope("read_probe", bytes, false);
  const Status status = ferrule::read_probe(scope.context(), view(checksum), view(bytes));
  if (!status) throw std::runtime_error(status.message());
}

}  // namespace

// Apart from the ops, since it serves `ferrule bench` alone.
STABLE_TORCH_LIBRARY(ferrule_bench, library) { library.def("read_probe(Tensor(a!) checksum, Tensor bytes) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(ferrule_bench, CompositeExplicitAutograd, library) {
  library.impl("read_probe", TORCH_BOX(&read_probe));
}

}  // namespace ferrule::pytorch
