#include "runtime/module_loader.h"

#include <dlfcn.h>

#include <filesystem>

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

}  // namespace

LoadedModule load_module(const std::string& name, const char* compiler) {
  const std::filesystem::path path = kOwnFolder / text("libferrule_", name, ".so");
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    return {nullptr, text("its module was not built; install Ferrule again with ", compiler, " on PATH")};
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return {nullptr, text("its module does not load: ", dlerror())};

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
