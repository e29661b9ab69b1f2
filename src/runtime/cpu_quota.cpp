#include "ferrule/cpu_quota.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <filesystem>
#include <fstream>

namespace ferrule {
namespace {

using Path = std::filesystem::path;

/// cgroup v2 has both numbers in one file, and "max" for no limit. v1 has two files, and -1.
std::optional<int> quota_in(const Path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, INT_MAX));
}

}  // namespace

std::optional<int> cpu_quota(const std::string& root) {
  std::optional<int> least;
  std::ifstream groups(Path(root) / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const Path mount = Path(root) / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    // Any ancestor may set the limit. A container may also see its own group as the mount's top.
    for (Path group = Path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<int> quota = quota_in(mount / group)) least = std::min(*quota, least.value_or(INT_MAX));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace ferrule
