#pragma once

#include <string>

namespace ferrule::pytorch {

struct Recorder;

/// What `use_backend`, `batch_invariant`, `trace` and `record` have set on this thread.
struct Settings {
  using OnCall = void (*)(const char* op, const char* backend, const char* kernel);

  std::string backend;
  bool batch_invariant = false;
  OnCall on_call = nullptr;
  Recorder* recorder = nullptr;
};

Settings& settings();

}  // namespace ferrule::pytorch
