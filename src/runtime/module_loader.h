#pragma once

#include <string>

#include "kernel/backend.h"

namespace ferrule {

struct LoadedModule {
  const Module* module = nullptr;
  std::string problem;  // Why there is none.
};

/// Loads libferrule_<name>.so from beside the core library, for the life of the process.
LoadedModule load_module(const std::string& name, const char* compiler);

}  // namespace ferrule
