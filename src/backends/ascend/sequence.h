// A kernel of this back end is a sequence of aclnn ops, with temporaries between them. Only aclnn knows how much
// workspace an op needs, so the same code goes through the sequence twice: to measure it, and to launch it.
#pragma once

#include <optional>

#include "backends/ascend/cann.h"
#include "backends/ascend/devices.h"
#include "ferrule/tensor.h"
#include "kernel/backend.h"

namespace ferrule::ascend {

/// Every method throws if aclnn reports an error. An `out` must not overlap an input.
class Sequence {
 public:
  enum class Mode : uint8_t { kMeasure, kLaunch };

  Sequence(const Queue& queue, Mode mode) : queue_(queue), mode_(mode), device_(queue.device) {}

  /// The scratch that the ops so far need.
  size_t scratch_bytes() const { return most_taken_; }

  /// Dense, and kept until the sequence ends.
  TensorView temporary(DType dtype, const Dims& shape);

  /// Converts the dtype. Only this and `multiply_by` may be given strided tensors.
  void copy(const TensorView& out, const TensorView& from);
  void fill(const TensorView& out, float value);
  void add(const TensorView& out, const TensorView& first, const TensorView& second);
  /// self += factor * other, which is broadcast.
  void add_to(const TensorView& self, const TensorView& other, float factor = 1);
  void add_to(const TensorView& self, float value);
  /// self *= other, which is broadcast.
  void multiply_by(const TensorView& self, const TensorView& other);
  /// SiLU or sigmoid.
  void activate(const TensorView& out, const TensorView& x, ActivationFn activation);

  // These three reduce the rows of a matrix.
  void mean(const TensorView& out, const TensorView& x);
  void rms_norm(const TensorView& out, const TensorView& x, const TensorView& gamma, float eps);
  void layer_norm(const TensorView& out, const TensorView& x, const std::optional<TensorView>& weight,
                  const std::optional<TensorView>& bias, float eps);

 private:
  template <class Plan, class... Arguments>
  void run(const AclnnOp<Plan>& op, const Arguments&... arguments);
  template <class Reduce>
  void for_batches(int64_t rows, const Reduce& reduce);
  /// Notes that the bytes after the temporaries are used, and gives their address.
  void* use_scratch(size_t bytes);

  const Queue& queue_;
  Mode mode_;
  DeviceScope device_;
  size_t taken_ = 0;
  size_t most_taken_ = 0;
};

}  // namespace ferrule::ascend
