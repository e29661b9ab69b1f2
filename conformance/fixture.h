// What a case works with: one back end, guarded tensors on its device, and seeded random numbers.
#pragma once

#include <functional>
#include <random>
#include <string>

#include "conformance/tensor.h"
#include "ferrule/context.h"

namespace ferrule::conformance {

class Fixture final : Tracer {
 public:
  using Op = std::function<Status(const Context&)>;

  Fixture(std::string backend, Device device, std::uint64_t seed)
      : backend_(std::move(backend)), device_(device), random_(seed) {}

  Device device() const { return device_; }
  bool on_host() const { return device_.type == DeviceType::kCpu; }
  Context context() { return {.backend = backend_, .tracer = this}; }

  /// Runs an op with exactly the workspace that it asks for, full of NaN.
  Status attempt(const Op& op);
  void run(const Op& op) { expect_ok(attempt(op)); }
  /// The traced name of the last op's kernels.
  const std::string& kernel() const { return kernel_; }
  /// On that variant, fails unless the last op ran a kernel with `name` in its own.
  void expect_kernel(std::string_view variant, std::string_view name) const;
  /// How many of the case's ops ran such a kernel.
  std::int64_t calls_of(std::string_view name) const;

  size_t workspace_used() const { return workspace_used_; }

  Tensor output(DType dtype, const Dims& shape, Layout layout = Layout::kDense) const {
    return {device_, dtype, shape, layout};
  }
  Tensor input(DType dtype, const Dims& shape, const Values& values, Layout layout = Layout::kDense) const;

  /// Normal values, rounded to `dtype`.
  Values normal(std::int64_t count, DType dtype, double deviation = 1);
  /// In [0, limit).
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  template <class List>
  auto pick(const List& list) {
    return list[below(static_cast<std::int64_t>(std::size(list)))];
  }

  /// Says what the case is trying, for the report of a failure.
  template <class... Parts>
  void trying(const Parts&... parts) {
    attempt_ = text(parts...);
  }
  const std::string& attempt_description() const { return attempt_; }

 private:
  void on_call(const char* op, const char* backend, const char* kernel) override;

  std::string backend_;
  Device device_;
  std::mt19937_64 random_;
  std::string kernel_;
  std::vector<std::string> all_kernels_;
  std::size_t workspace_used_ = 0;
  std::string attempt_;
  std::vector<Memory> workspaces_;  // Kept until the case ends, since a GPU may still be using one.
};

/// Defining one adds it to the suite.
struct Case {
  Case(const char* name, void (*run)(Fixture& fixture)) noexcept;
  static const Case* first();

  const char* name;
  void (*run)(Fixture& fixture);
  const Case* next = nullptr;
};

inline DType index_type(Fixture& fixture) { return fixture.pick(std::array{DType::kInt32, DType::kInt64}); }

inline std::int64_t count_of(const Dims& shape) { return TensorView::contiguous(nullptr, {}, shape).element_count(); }

}  // namespace ferrule::conformance
