#pragma once

#include <initializer_list>

#include "base/text.h"
#include "ferrule/activation.h"
#include "ferrule/status.h"
#include "ferrule/tensor.h"

namespace ferrule {

/// Checks an op's arguments, and keeps the first failure: "rms_norm: weight must have shape [4096], got [4095]".
class Check {
 public:
  explicit Check(const char* op) : op_(op) {}

  explicit operator bool() const { return message_.empty(); }
  Status error() const { return {StatusCode::kInvalidArgument, message_}; }

  /// The message's parts are joined only on failure.
  template <class... Parts>
  Check& that(bool holds, const Parts&... parts) {
    if (!holds && *this) message_ = text(op_, ": ", parts...);
    return *this;
  }

  /// A well-formed view, on the device of the first tensor that was checked.
  Check& tensor(const char* name, const TensorView& tensor);
  /// As `tensor`, with no element stored twice.
  Check& output(const char* name, const TensorView& tensor);
  Check& has_rows(const char* name, const TensorView& tensor);
  Check& rank(const char* name, const TensorView& tensor, int rank) {
    return that(tensor.rank() == rank, name, " must have ", rank, rank == 1 ? " dimension" : " dimensions",
                ", got shape ", tensor.shape());
  }
  Check& dtype(const char* name, const TensorView& tensor, std::initializer_list<DType> allowed);
  Check& floating(const char* name, const TensorView& tensor);
  Check& shape(const char* name, const TensorView& tensor, const Dims& expected);
  Check& broadcasts(const char* name, const TensorView& tensor, const Dims& shape);
  /// A tensor of a float type.
  Check& floats(const char* name, const TensorView& tensor) {
    return this->tensor(name, tensor).floating(name, tensor);
  }
  Check& floats(const char* name, const TensorView& tensor, int rank) {
    return floats(name, tensor).rank(name, tensor, rank);
  }
  /// A tensor of int32 or int64.
  Check& indices(const char* name, const TensorView& tensor);
  /// `size` cuts a row of `width` into whole groups.
  Check& divides(const char* name, std::int64_t size, std::int64_t width);
  Check& fewer(const char* name, std::int64_t count, std::int64_t limit, const char* things) {
    return that(count < limit, name, " must have fewer than ", limit, " ", things, ", got ", count);
  }
  Check& activation(Activation activation) {
    return that(activation <= Activation::kSigmoid, "activation must be SiLU (0) or sigmoid (1), got ",
                static_cast<int>(activation));
  }
  /// The dtype and shape of `model`.
  Check& like(const char* name, const TensorView& tensor, const TensorView& model);

 private:
  const char* op_;
  const char* first_name_ = nullptr;
  Device device_;
  std::string message_;
};

}  // namespace ferrule
