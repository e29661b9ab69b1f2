// Reached through ctypes, which releases the interpreter for the length of a replay.
#include "bindings/torch/recorder.h"

#include <exception>
#include <new>

#include "bindings/torch/scope.h"
#include "bindings/torch/settings.h"

namespace ferrule::pytorch {

extern "C" {

/// Null means that memory ran out.
FERRULE_API Recorder* ferrule_py_new_recorder() noexcept {
  try {
    return new Recorder;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

FERRULE_API void ferrule_py_delete_recorder(Recorder* recorder) { delete recorder; }

FERRULE_API void ferrule_py_set_recorder(Recorder* recorder) { settings().recorder = recorder; }

/// Null, or an error that is valid until the thread's next replay.
FERRULE_API const char* ferrule_py_replay(const Recorder* recorder) noexcept {
  static thread_local std::string error;
  try {
    if (recorder->temporaries.empty()) return nullptr;
    const Scope scope("replay", recorder->temporaries.front(), false);
    const Status status = recorder->recording.replay(scope.context());
    if (status) return nullptr;
    error = status.message();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  return error.c_str();
}
}

}  // namespace ferrule::pytorch
