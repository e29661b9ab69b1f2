#include "runtime/module_loader.h"

#include <dlfcn.h>

#include <filesystem>
#include <system_error>

#include "base/text.h"

namespace ferrule {
namespace {

std::filesystem::path find_own_folder() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&load_module), &info) == 0 || info.dli_fname == nullptr) return {};
  std::error_code ignored;
  return std::filesystem::absolute(info.dli_fname, ignored).parent_path();
}

// Found at start-up: the loader's path may be relative to a folder that the program later leaves.
const std::filesystem::path kOwnFolder = find_own_folder();

// Turns the loader's two usual complaints about a vendor's runtime into advice.
std::string explain(std::string_view failure) {
  const std::string_view first_part = failure.substr(0, failure.find(": "));
  if (failure.find("cannot open shared object") != std::string_view::npos) {
    return text("its module needs the runtime library ", first_part,
                ", which was not found; install that release of the runtime, or add its folder to LD_LIBRARY_PATH");
  }
  if (failure.find("undefined symbol") != std::string_view::npos ||
      failure.find("version `") != std::string_view::npos) {
    return text("its module was built for another version of a runtime library; install Ferrule again (", failure, ")");
  }
  return text("its module does not load: ", failure);
}

}  // namespace

LoadedModule load_module(const std::string& name, const char* compiler) {
  const std::filesystem::path path = kOwnFolder / text("libferrule_", name, ".so");
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    return {nullptr, text("its module was not built; install Ferrule again with ", compiler, " on PATH")};
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return {nullptr, explain(dlerror())};

  const auto entry = reinterpret_cast<const Module* (*)()>(dlsym(library, "ferrule_module"));
  if (entry == nullptr) return {nullptr, text(path.native(), " is not a Ferrule module")};
  const Module* module = entry();
  if (module->version != kModuleVersion) {
    return {nullptr, text(path.native(), " has module version ", module->version, ", and this library needs ",
                          kModuleVersion, "; install Ferrule again")};
  }
  return {module, {}};
}

}  // namespace ferrule
