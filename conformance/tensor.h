#pragma once

#include "conformance/memory.h"
#include "conformance/numbers.h"

namespace ferrule::conformance {

/// How a tensor lies in its memory. All the bytes around and between its elements are canaries.
enum class Layout : std::uint8_t {
  kDense,       // Ends at the guard.
  kDenseFirst,  // Starts at the guard.
  kMisaligned,  // Dense, one element past an aligned address.
  kSliced,      // Every outer axis is a slice of a longer one, and rows stay aligned.
  kOddRows,     // Rows are 2 elements further apart than their width.
  kTransposed,  // The strides are in reverse order.
};

inline constexpr std::array kLayouts = {Layout::kDense,  Layout::kDenseFirst, Layout::kMisaligned,
                                        Layout::kSliced, Layout::kOddRows,    Layout::kTransposed};

const char* name_of(Layout layout);

/// A tensor under test. It starts full of canaries.
class Tensor {
 public:
  Tensor(Device device, DType dtype, const Dims& shape, Layout layout);

  operator const TensorView&() const { return view_; }  // NOLINT(google-explicit-constructor): passed to ops.
  const TensorView& view() const { return view_; }

  void set(const Values& values) const;
  /// The elements in row-major order. Fails if a canary around them has changed.
  Values values() const;
  /// As `values`, with their bits.
  std::vector<std::uint64_t> bits() const;
  bool untouched() const;

 private:
  struct Plan {
    Dims strides;
    std::size_t lead = 0;  // Bytes before the first element.
    std::size_t size = 0;
  };
  static Plan plan(DType dtype, const Dims& shape, Layout layout);
  Tensor(Device device, DType dtype, const Dims& shape, Layout layout, const Plan& plan);
  std::vector<std::size_t> offsets() const;

  Memory memory_;
  TensorView view_;
};

}  // namespace ferrule::conformance
