#pragma once

#include <optional>
#include <string>

#include "ferrule/export.h"

namespace ferrule {

/// The whole CPUs that this process's control groups allow it, and at least 1. Nothing if they set no limit.
/// More threads than that are stopped for part of each period, and the others then wait for them.
/// `root` is the folder that holds proc/ and sys/.
FERRULE_API std::optional<int> cpu_quota(const std::string& root = "/");

}  // namespace ferrule
