#pragma once

#include <optional>

#include "kernel/backend.h"

namespace ferrule::intel {

/// A build with the tests links a definition that adds their variant to the module.
std::optional<Backend> test_variant();

}  // namespace ferrule::intel
