// The norms as an engine in C calls them, with CANN's memory and stream.
#include "conformance/cases/norms.h"
#include "ferrule/ferrule.h"
#include "tests/cpp/ascend/mock/controls.h"

namespace ferrule::conformance {
namespace {

void expect_c(ferrule_status status) { expect(status == FERRULE_OK, ferrule_last_error()); }

const Case kNorms("C: the norms run on a stream, with the workspace that they ask for", [](Fixture& fixture) {
  expect_c(ferrule_check_backend("ascend"));
  const int64_t shape[] = {1, 4};
  const Tensor x = fixture.output(DType::kFloat32, {1, 4});
  const Tensor y = fixture.input(DType::kFloat32, {1, 4}, {0, 0, 0, 4});
  const ferrule_tensor first{x.view().data(), FERRULE_FLOAT32, 2, shape, nullptr, FERRULE_NPU, 0};
  const ferrule_tensor second{y.view().data(), FERRULE_FLOAT32, 2, shape, nullptr, FERRULE_NPU, 0};
  aclrtStream stream = nullptr;
  expect(aclrtCreateStream(&stream) == ACL_SUCCESS, "no stream");

  const auto gives = [&](const Values& expected, const std::function<ferrule_status(const ferrule_context*)>& call) {
    x.set({3, 3, -3, -3});
    expect(call(nullptr) == FERRULE_INVALID_ARGUMENT, "it ran without workspace");
    ferrule_context context{};
    size_t bytes = 0;
    context.workspace_query = &bytes;
    expect_c(call(&context));
    const Memory workspace(fixture.device(), bytes);
    context = {stream, nullptr, workspace.address(), bytes, nullptr, nullptr, nullptr, nullptr};
    expect_c(call(&context));
    expect(aclrtSynchronizeStream(stream) == ACL_SUCCESS, "the stream failed");
    expect_within(x.values(), expected, [](size_t /*i*/) { return 1e-4; });
  };
  gives({1, 1, -1, -1}, [&](auto* context) { return ferrule_rms_norm(context, &first, &first, nullptr, 0, 0); });
  gives({1, 1, -1, -1},
        [&](auto* context) { return ferrule_layer_norm(context, &first, &first, nullptr, nullptr, 0, 0); });
  for (const int32_t route : {FERRULE_ROUTE_FUSED, FERRULE_ROUTE_SPLIT}) {
    gives({0.5, 0.5, -0.5, -0.98201}, [&](auto* context) {
      return ferrule_gated_rms_norm(context, &first, &first, &second, nullptr, 0, FERRULE_SIGMOID, true, 0, route);
    });
  }
  gives(normalised({3, 3, -3, 1}, 4, 0),
        [&](auto* context) { return ferrule_add_rms_norm_(context, &first, &second, nullptr, 0, 0); });
  expect_equal(y.values(), {3, 3, -3, 1});

  mock_cann::controls().calls_before_fault = 2;  // After the tensor and the scalar of the first op.
  expect(ferrule_rms_norm(nullptr, &first, &first, nullptr, 0, 0) == FERRULE_NO_KERNEL, "the fault was not reported");
  expect(
      std::string_view(ferrule_last_error()).ends_with("GetWorkspaceSize failed with error 561000: an injected fault"),
      ferrule_last_error());
});

}  // namespace
}  // namespace ferrule::conformance
