// An op of a recording, as the passes see it.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/activation.h"
#include "ferrule/recording.h"
#include "ferrule/tensor.h"
#include "runtime/step.h"

namespace ferrule::graph {

// The arguments of the ops that passes know, as the public functions take them.

struct MultiplyAdd {
  TensorView out;
  TensorView x;
  std::optional<TensorView> factor;
  std::optional<TensorView> addend;
};

struct RmsNorm {
  TensorView out;
  TensorView x;
  std::optional<TensorView> weight;
  float eps;
  float weight_offset;
};

struct UnaryActivation {
  TensorView out;
  TensorView x;
  Activation kind;
};

using Arguments = std::variant<std::monostate, MultiplyAdd, RmsNorm, UnaryActivation>;

/// What a context says about the choice of kernels.
struct KernelChoice {
  std::string backend;
  bool batch_invariant = false;

  bool operator==(const KernelChoice&) const = default;
};

struct Op : RecordedOp {
  Arguments arguments = {};
  /// The kernels that it was lowered to. A foreign op has none.
  std::vector<Step> steps = {};
  /// The context's at the time, which a replacement is lowered for.
  KernelChoice choice = {};
  Device device = {};
  const GraphApi* graphs = nullptr;
};

using Ops = std::vector<Op>;

}  // namespace ferrule::graph

namespace ferrule {

/// The library's own way into a recording.
struct RecordingAccess {
  static void append(Recording& recording, graph::Op op);
  static graph::Ops take_ops(Recording recording);
};

}  // namespace ferrule
