#include "backends/ascend/cann.h"

#include <dlfcn.h>

#include <stdexcept>

#include "base/text.h"

namespace ferrule::ascend {
namespace {

constexpr int kOpenFlags = RTLD_LAZY | RTLD_LOCAL;

}  // namespace

Library::Library(const char* name) : name_(name), handle_(dlopen(name, kOpenFlags)) {
  if (handle_ != nullptr) return;
  throw std::runtime_error(text("CANN does not load; install it, and source its set_env.sh (", dlerror(), ")"));
}

void* Library::find(const char* function) const {
  if (void* address = dlsym(handle_, function)) return address;
  throw std::runtime_error(
      text("CANN's ", name_, " has no ", function, "; install CANN 8.1 or later, with its kernels"));
}

Library op_library(const char* of_family) {
  constexpr const char* kOfAllOps = "libopapi.so";
  // CANN forbids mixing the two kinds, so the one that the program has loaded comes first.
  const bool is_split =
      dlopen(kOfAllOps, kOpenFlags | RTLD_NOLOAD) == nullptr && dlopen(of_family, kOpenFlags) != nullptr;
  return Library(is_split ? of_family : kOfAllOps);
}

const Cann& cann() {
  static const Cann found;
  return found;
}

void check(aclError status, const char* function, const char* phase) {
  if (status == ACL_SUCCESS) return;
  const char* message = cann().aclGetRecentErrMsg();
  throw std::runtime_error(text(function, phase, " failed with error ", status, ": ",
                                message != nullptr ? message : "CANN gave no message"));
}

}  // namespace ferrule::ascend
