#include "boundary.h"
#include "ferrule/backends.h"

using namespace ferrule;
using namespace ferrule::c;

int32_t ferrule_abi_version() { return FERRULE_ABI_VERSION; }

ferrule_status ferrule_check_backend(const char* name) {
  return guarded("check_backend", [&] {
    const BackendInfo info = backend_info(&given("name", name));
    return info.variants.empty() ? Status(StatusCode::kNoKernel, text(name, " cannot run: ", info.problem)) : Status();
  });
}

ferrule_status ferrule_recording_create(ferrule_recording** recording) {
  return guarded("recording_create", [&] {
    given("recording", recording) = nullptr;
    *recording = new ferrule_recording;
    return Status();
  });
}

ferrule_status ferrule_recording_replay(const ferrule_context* context, const ferrule_recording* recording) {
  return run_op("recording_replay", context, [&](const Context& in) {
    require(in.recording == nullptr && in.workspace_query == nullptr, "a replay cannot be recorded or measured");
    return given("recording", recording).replay(in);
  });
}

void ferrule_recording_destroy(ferrule_recording* recording) { delete recording; }
