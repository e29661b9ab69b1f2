// The mock must refuse wrong calls, or the other tests would show little.
#include <unistd.h>

#include "conformance/fixture.h"
#include "tests/cpp/ascend/mock/controls.h"

namespace ferrule::conformance {
namespace {

void expect_refusal(bool is_refused, std::string_view part) {
  const char* message = aclGetRecentErrMsg();
  expect(is_refused && message != nullptr && std::string_view(message).find(part) != std::string_view::npos,
         "expected a refusal with \"", part, "\", got \"", message != nullptr ? message : "", "\"");
}

/// A right call of aclnnRmsNorm, for a case to spoil. Each tensor has its own page of one allocation.
class Norm {
 public:
  static constexpr size_t kPage = 4096;

  explicit Norm(Device device) : memory_(device, 5 * kPage) {}
  Norm(const Norm&) = delete;
  Norm& operator=(const Norm&) = delete;
  ~Norm() {
    for (const aclTensor* each : made_) aclDestroyTensor(each);
  }

  std::byte* page(int index) const { return memory_.address() + index * kPage; }

  aclTensor* tensor(void* data, const Dims& shape, aclDataType dtype = ACL_FLOAT16, int64_t storage_size = 64) {
    const Dims strides = TensorView::contiguous(nullptr, {}, shape).strides();
    return made_.emplace_back(
        aclCreateTensor(shape.begin(), shape.size(), dtype, strides.begin(), 0, ACL_FORMAT_ND, &storage_size, 1, data));
  }

  aclnnStatus plan() { return aclnnRmsNormGetWorkspaceSize(x, gamma, 1e-6, out, rstd, &bytes, &executor); }
  aclnnStatus launch() const { return aclnnRmsNorm(workspace, bytes, executor, nullptr); }

 private:
  Memory memory_;
  std::vector<aclTensor*> made_;

 public:
  aclTensor* x = tensor(page(0), {2, 8});
  aclTensor* gamma = tensor(page(1), {8});
  aclTensor* out = tensor(page(2), {2, 8});
  aclTensor* rstd = tensor(page(3), {2, 1}, ACL_FLOAT);
  void* workspace = page(4);
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
};

using Spoil = void (*)(Norm& norm);

const Case kTensors("mock: a tensor must be aligned, and within its storage", [](Fixture& fixture) {
  Norm norm(fixture.device());
  expect_refusal(norm.tensor(norm.page(0) + 16, {8}) == nullptr, "aligned to 32 bytes");
  expect_refusal(norm.tensor(norm.page(0), {8}, ACL_FLOAT, 7) == nullptr, "leaves its storage");
});

const Case kFirstPhase("mock: the first phase checks dtypes and shapes", [](Fixture& fixture) {
  const std::pair<const char*, Spoil> mistakes[] = {
      {"is null", [](Norm& norm) { norm.rstd = nullptr; }},
      {"gamma must be float32 or", [](Norm& norm) { norm.gamma = norm.tensor(norm.page(1), {8}, ACL_BF16); }},
      {"gamma must have shape [8]", [](Norm& norm) { norm.gamma = norm.tensor(norm.page(1), {7}); }},
      {"gamma must not be empty", [](Norm& norm) { norm.gamma = norm.tensor(norm.page(1), {0}); }},
      {"yOut must be float16", [](Norm& norm) { norm.out = norm.tensor(norm.page(2), {2, 8}, ACL_FLOAT); }},
      {"rstdOut must have shape [2, 1]", [](Norm& norm) { norm.rstd = norm.tensor(norm.page(3), {2}, ACL_FLOAT); }},
      {"1 to 8 dimensions", [](Norm& norm) { norm.x = norm.tensor(norm.page(0), {1, 1, 1, 1, 1, 1, 1, 2, 8}); }},
      {"no longer alive", [](Norm& norm) { aclDestroyTensor(norm.x); }},
  };
  for (const auto& [message, spoil] : mistakes) {
    Norm norm(fixture.device());
    spoil(norm);
    expect_refusal(norm.plan() != ACL_SUCCESS, message);
  }
});

const Case kSecondPhase("mock: the second phase checks the executor and the workspace", [](Fixture& fixture) {
  const std::pair<const char*, Spoil> mistakes[] = {
      {"no longer alive", [](Norm& norm) { expect(norm.launch() == ACL_SUCCESS, "a right call was refused"); }},
      {"workspace is too small", [](Norm& norm) { --norm.bytes; }},
      {"not within an allocation", [](Norm& norm) { norm.workspace = norm.page(5) - 32; }},
      {"x overlaps the workspace", [](Norm& norm) { norm.workspace = norm.page(0); }},
      {"destroyed before the launch", [](Norm& norm) { aclDestroyTensor(norm.gamma); }},
  };
  for (const auto& [message, spoil] : mistakes) {
    Norm norm(fixture.device());
    expect(norm.plan() == ACL_SUCCESS, "a right call was refused");
    spoil(norm);
    expect_refusal(norm.launch() != ACL_SUCCESS, message);
  }
  Norm norm(fixture.device());
  expect(norm.plan() == ACL_SUCCESS, "a right call was refused");
  expect_refusal(aclDestroyAclOpExecutor(norm.executor) != ACL_SUCCESS, "only a repeatable executor");
  expect_refusal(aclnnSilu(norm.workspace, norm.bytes, norm.executor, nullptr) != ACL_SUCCESS, "that of aclnnRmsNorm");
});

const Case kMemory("mock: an op needs device memory, and an output of its own", [](Fixture& fixture) {
  alignas(32) static uint16_t on_host[64];
  const std::pair<const char*, Spoil> mistakes[] = {
      {"not within an allocation", [](Norm& norm) { norm.x = norm.tensor(on_host, {2, 8}); }},
      {"yOut overlaps x", [](Norm& norm) { norm.out = norm.x; }},
      {"on another device", [](Norm& /*norm*/) { aclrtSetDevice(1); }},
  };
  for (const auto& [message, spoil] : mistakes) {
    Norm norm(fixture.device());
    spoil(norm);
    expect(norm.plan() == ACL_SUCCESS, "the first phase looked at memory");
    expect_refusal(norm.launch() != ACL_SUCCESS, message);
  }
});

const Case kHidden("mock: the host cannot read device memory", [](Fixture& fixture) {
  const Memory memory(fixture.device(), 1);
  int ends[2];
  expect(pipe(ends) == 0, "no pipe");
  // The system call fails where a load would end the program.
  const bool is_readable = write(ends[1], memory.address(), 1) == 1;
  for (const int end : ends) close(end);
  expect(!is_readable, "it can");
});

}  // namespace
}  // namespace ferrule::conformance
