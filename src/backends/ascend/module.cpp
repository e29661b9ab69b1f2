#include "backends/ascend/module.h"

#include "backends/ascend/kernels.h"
#include "kernel/define.h"

namespace ferrule::ascend {
namespace {

template <class Args>
void launch(const Args& args, const Queue& queue) {
  Sequence ops(queue, Sequence::Mode::kLaunch);
  compose(ops, args);
}

// Measuring has aclnn check every op, so a call that it refuses launches nothing.
template <class Args>
Kernel measured(const char* name, const Args& args, const Queue& queue) {
  size_t scratch_bytes = 0;
  const ErrorText refusal = catch_error([&] {
    Sequence ops(queue, Sequence::Mode::kMeasure);
    compose(ops, args);
    scratch_bytes = ops.scratch_bytes();
  });
  return refusal != nullptr ? Kernel{.name = refusal} : make_kernel<launch<Args>>(name, scratch_bytes);
}

struct Kernels {
  static Kernel choose(const CopyArgs& args, const Queue& queue) { return measured("copy", args, queue); }
  static Kernel choose(const GateArgs& args, const Queue& queue) { return measured(args.name(), args, queue); }
  static Kernel choose(const LayerNormArgs& args, const Queue& queue) { return measured("layer_norm", args, queue); }

  static Kernel choose(const NormArgs& args, const Queue& queue) {
    return measured(args.gate.exists() ? "gated_norm" : "norm", args, queue);
  }

  template <class Args>
  static Kernel choose(const Args& /*args*/, const Queue& /*queue*/) {
    return {};
  }
};

constexpr Backend kBackend{"aclnn", WeightLayout::kGguf, problem, choose_kernel<Kernels>};

}  // namespace

const Module& module() {
  static const Module module{kModuleVersion, 1, &kBackend, &device_api()};
  return module;
}

}  // namespace ferrule::ascend
