// What the mock's ops need of its libnnopbase.
#pragma once

#include <optional>
#include <vector>

#include "tests/cpp/ascend/mock/runtime.h"

#pragma GCC visibility push(default)

namespace ferrule::mock_cann {

using Floats = std::vector<float>;

/// The elements in row-major order, after a broadcast to `shape`.
Floats read(const TensorView& tensor, const Dims& shape);
inline Floats read(const TensorView& tensor) { return read(tensor, tensor.shape()); }
/// Rounds to nearest even.
void write(const TensorView& tensor, const Floats& values);
/// Keeps every bit. The dtypes are the same.
void move_bits(const TensorView& to, const TensorView& from);

/// Sums in fp64 and rounds once, as a good tree of fp32 additions nearly does.
float row_mean(const float* row, int64_t width, int64_t rows_in_call);

/// The first phase of an op. Each method checks a handle, and notes how the op uses it.
class Plan {
 public:
  TensorView input(const char* name, const aclTensor* tensor);
  std::optional<TensorView> optional_input(const char* name, const aclTensor* tensor);
  /// Must overlap no other argument: where CANN allows that, it has an op with `Inplace` in its name.
  TensorView output(const char* name, const aclTensor* tensor);
  /// An input may be the same tensor.
  TensorView updated(const char* name, const aclTensor* tensor);
  float scalar(const aclScalar* scalar);
  Dims array(const aclIntArray* array);

  /// Refuses at the launch unless the arguments are still alive, and in device memory that they may share.
  void check_arguments(const TensorView& workspace) const;
  uint64_t workspace_bytes() const;

 private:
  enum class Use : uint8_t { kRead, kWritten, kUpdated };
  struct Operand {
    const char* name;
    TensorView view;
    Use use;
  };
  TensorView take(const char* name, const aclTensor* tensor, Use use);

  std::vector<Operand> operands_;
  std::vector<const void*> handles_;
};

using Work = std::function<void()>;

aclnnStatus plan_op(const char* op, uint64_t* bytes, aclOpExecutor** executor, const std::function<Work(Plan&)>& check);
aclnnStatus launch_op(const char* op, void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream);

/// With a last axis of 1.
inline Dims reduced(Dims shape) {
  shape[-1] = 1;
  return shape;
}

inline void require_shape(const char* name, const TensorView& tensor, const Dims& shape) {
  require(tensor.shape() == shape, kInvalidArgument, name, " must have shape ", shape, ", got ", tensor.shape());
}

inline void require_like(const char* name, const TensorView& tensor, const TensorView& model) {
  require_shape(name, tensor, model.shape());
  require(tensor.dtype() == model.dtype(), kInvalidArgument, name, " must be ", model.dtype());
}

}  // namespace ferrule::mock_cann

#pragma GCC visibility pop

#define FERRULE_MOCK_LAUNCH(op)                                                                  \
  aclnnStatus op(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream) { \
    return ferrule::mock_cann::launch_op(#op, workspace, bytes, executor, stream);               \
  }
