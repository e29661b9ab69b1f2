// Runs this folder's cases on the mock of CANN. No case may leave a handle alive.
#include <cstdio>

#include "conformance/fixture.h"
#include "ferrule/backends.h"
#include "tests/cpp/ascend/mock/controls.h"

namespace ferrule::conformance {
namespace {

// Must come before any case.
void start_as_an_engine(Fixture& /*fixture*/) {
  const BackendInfo info = backend_info("ascend");
  expect(info.variants == std::vector<std::string>{"aclnn"}, "it cannot run: ", info.problem);
  expect(info.device_type == DeviceType::kNpu && info.devices == std::vector<std::string>(2, "Ascend910B3"),
         "the devices are wrong");
  expect(!mock_cann::counts().is_started, "listing the back ends started CANN");
  expect(aclInit(nullptr) == ACL_SUCCESS, "CANN does not start");
}

bool passes(const char* name, void (*run)(Fixture& fixture)) {
  mock_cann::controls() = {};
  const int handles = mock_cann::counts().handles;
  Fixture fixture("ascend", {DeviceType::kNpu, 0}, 1);
  try {
    if (mock_cann::counts().is_started) aclrtSetDevice(0);
    run(fixture);
    expect(mock_cann::counts().handles == handles, mock_cann::counts().handles - handles, " handles were leaked");
    std::printf("ok    %s\n", name);
    return true;
  } catch (const std::exception& failure) {
    std::printf("FAIL  %s\n      %s: %s\n", name, fixture.attempt_description().c_str(), failure.what());
    return false;
  }
}

}  // namespace
}  // namespace ferrule::conformance

int main() {
  using namespace ferrule::conformance;
  bool all_pass = passes("listing the back ends leaves the start of CANN to the program", start_as_an_engine);
  for (const Case* test = Case::first(); test != nullptr; test = test->next) all_pass &= passes(test->name, test->run);
  return all_pass ? 0 : 1;
}
