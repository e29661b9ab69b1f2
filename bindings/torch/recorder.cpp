// Reached through ctypes, which releases the interpreter for the length of a call. A function that can fail returns
// null, or an error that is valid until the thread's next call.
#include "bindings/torch/recorder.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <new>

#include "bindings/torch/scope.h"
#include "bindings/torch/settings.h"

namespace ferrule::pytorch {
namespace {

template <class Work>
const char* error_of(const Work& work) noexcept {
  static thread_local std::string error;
  try {
    const Status status = work();
    if (status) return nullptr;
    error = status.message();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  return error.c_str();
}

/// Runs Ferrule's ops from `position` to the next foreign op, or to the end of their part.
Status resume(const Recorder& recorder, size_t position) {
  if (recorder.temporaries.empty()) return {};
  const Scope scope("replay", recorder.temporaries.front(), false);
  Context context = scope.context();
  context.tracer = nullptr;  // Python traces a replay itself: ctypes swallows an interrupt in a callback.
  return recorder.recording.resume(context, position);
}

/// As Python describes it. A mask has 0 for the last two sizes.
struct ListedMove {
  struct Side {
    const void* data;
    int64_t sizes[4];
  };
  Side from;
  Side to;
  int64_t element_bytes;

  /// Only the size of an element matters to a move.
  TensorView view(const Side& side, Device device) const {
    const DType wide = element_bytes == 2 ? DType::kBFloat16 : DType::kFloat32;
    return TensorView::contiguous(side.data, element_bytes == 1 ? DType::kBool : wide,
                                  Dims(std::span(side.sizes, side.sizes[2] == 0 ? 2 : 4)), device);
  }
};

}  // namespace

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

/// `ranges` holds the reads, then the writes.
FERRULE_API const char* ferrule_py_append_foreign(Recorder* recorder, const char* name, int64_t id,
                                                  const MemoryRange* ranges, size_t reads, size_t writes,
                                                  bool has_side_effects) noexcept {
  return error_of([&] {
    recorder->recording.append_foreign({name,
                                        "pytorch",
                                        {},
                                        {ranges, ranges + reads},
                                        {ranges + reads, ranges + reads + writes},
                                        id,
                                        has_side_effects});
    return Status();
  });
}

/// `ranges` holds the inputs, then the temporaries by address. Sets `is_used` for each temporary that an op still uses.
FERRULE_API const char* ferrule_py_optimize(Recorder* recorder, const MemoryRange* ranges, size_t inputs,
                                            size_t temporaries, bool* is_used) noexcept {
  return error_of([&] {
    const MemoryRoles roles{{ranges, inputs}, {ranges + inputs, temporaries}};
    Recording& recording = recorder->recording;
    if (recorder->temporaries.empty()) {
      recording.optimize({}, roles);
    } else {
      const Tensor on_device = recorder->temporaries.front();  // A copy, since the vector may grow.
      Scope scope("optimize", on_device, false);
      scope.join(*recorder);
      recording.optimize(scope.context(), roles);
    }
    const auto mark = [&](const MemoryRange& range) {
      const auto found = std::ranges::upper_bound(roles.temporaries, range.begin, {}, &MemoryRange::end);
      if (found != roles.temporaries.end() && found->overlaps(range)) is_used[found - roles.temporaries.begin()] = true;
    };
    for (size_t position = 0; position < recording.size(); ++position) {
      std::ranges::for_each(recording[position].reads, mark);
      std::ranges::for_each(recording[position].writes, mark);
    }
    return Status();
  });
}

/// A line for each op, with tabs between its name, back end, kernels and foreign id. Null means that memory ran out.
FERRULE_API const char* ferrule_py_list_ops(const Recorder* recorder) noexcept {
  static thread_local std::string lines;
  const char* error = error_of([&] {
    lines.clear();
    for (size_t position = 0; position < recorder->recording.size(); ++position) {
      const RecordedOp& op = recorder->recording[position];
      lines.append(op.name).append("\t").append(op.backend).append("\t").append(op.kernels).append("\t");
      lines.append(op.foreign_id ? std::to_string(*op.foreign_id) : "").append("\n");
    }
    return Status();
  });
  return error == nullptr ? lines.c_str() : nullptr;
}

FERRULE_API size_t ferrule_py_setup_size(const Recorder* recorder) { return recorder->recording.setup_size(); }

FERRULE_API bool ferrule_py_has_device_graph(const Recorder* recorder) {
  return recorder->recording.has_device_graph();
}

/// Sets `reads` for each op that reads any of the range.
FERRULE_API void ferrule_py_find_uses(const Recorder* recorder, uintptr_t begin, uintptr_t end, bool* reads) {
  const auto overlaps = [&](const MemoryRange& range) { return range.overlaps({begin, end}); };
  for (size_t position = 0; position < recorder->recording.size(); ++position) {
    reads[position] = std::ranges::any_of(recorder->recording[position].reads, overlaps);
  }
}

FERRULE_API const char* ferrule_py_move_caches(Recorder* recorder, const ListedMove* listed, size_t count,
                                               bool* has_moved) noexcept {
  return error_of([&] {
    if (recorder->temporaries.empty()) return Status();
    std::vector<MovedTensor> moves;
    for (const ListedMove& each : std::span(listed, count))
      moves.push_back({each.view(each.from, recorder->device), each.view(each.to, recorder->device)});
    const Tensor on_device = recorder->temporaries.front();
    Scope scope("move_caches", on_device, false);
    scope.join(*recorder);
    *has_moved = recorder->recording.move_caches(scope.context(), moves);
    return Status();
  });
}

FERRULE_API const char* ferrule_py_resume(const Recorder* recorder, size_t position) noexcept {
  return error_of([&] { return resume(*recorder, position); });
}

/// Replays two recordings in turn, on the CPU, while `goes_on` is set. It ends after `most` rounds or after `seconds`,
/// and counts the rounds in `done`. They have no foreign ops, and are set up.
FERRULE_API const char* ferrule_py_repeat(const Recorder* first, const Recorder* second, const bool* goes_on,
                                          int64_t most, double seconds, int64_t* done) noexcept {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  return error_of([&] {
    do {
      for (const Recorder* recorder : {first, second}) {
        if (Status status = resume(*recorder, recorder->recording.setup_size()); !status) return status;
      }
    } while (++*done < most && *goes_on && std::chrono::steady_clock::now() < end);
    return Status();
  });
}
}

}  // namespace ferrule::pytorch
