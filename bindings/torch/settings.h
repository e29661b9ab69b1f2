#pragma once

#include <string>

namespace ferrule::pytorch {

/// What `use_backend` and `trace` have set on this thread.
struct Settings {
  using OnCall = void (*)(const char* op, const char* backend, const char* kernel);

  std::string backend;
  OnCall on_call = nullptr;
};

Settings& settings();

}  // namespace ferrule::pytorch
