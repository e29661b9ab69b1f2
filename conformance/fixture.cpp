#include "conformance/fixture.h"

#include <algorithm>

namespace ferrule::conformance {
namespace {

const Case* first_case = nullptr;
const Case** last_link = &first_case;

}  // namespace

Case::Case(const char* name, void (*run)(Fixture& fixture)) noexcept : name(name), run(run) {
  *last_link = this;
  last_link = &next;
}

const Case* Case::first() { return first_case; }

Status Fixture::attempt(const Op& op) {
  Context call = context();
  size_t bytes = 0;
  if (Status status = workspace_bytes(call, bytes, op); !status) return status;
  workspace_used_ = bytes;
  if (bytes > 0) {
    const Memory& workspace = workspaces_.emplace_back(device_, bytes);
    workspace.write(0, Bytes(bytes, kCanary));
    call.workspace = {workspace.address(), bytes};
  }
  return op(call);
}

void Fixture::on_call(const char* /*op*/, const char* backend, const char* kernel) {
  expect(backend_.starts_with(backend), "the call ran on ", backend);
  kernel_ = all_kernels_.emplace_back(kernel);
}

void Fixture::expect_kernel(std::string_view variant, std::string_view name) const {
  expect(!backend_.ends_with(variant) || kernel_.find(name) != std::string::npos, "it did not run as ", name);
}

int64_t Fixture::calls_of(std::string_view name) const {
  return std::ranges::count_if(all_kernels_,
                               [&](const std::string& kernel) { return kernel.find(name) != std::string::npos; });
}

Tensor Fixture::input(DType dtype, const Dims& shape, const Values& values, Layout layout) const {
  Tensor tensor = output(dtype, shape, layout);
  tensor.set(values);
  return tensor;
}

Values Fixture::normal(int64_t count, DType dtype, double deviation) {
  std::normal_distribution<double> distribution(0, deviation);
  Values values(count);
  for (double& value : values) value = rounded(distribution(random_), dtype);
  return values;
}

}  // namespace ferrule::conformance
