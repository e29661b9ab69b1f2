// Turns a back end's typed functions, which may throw, into the entries of backend.h.
#pragma once

#include <exception>
#include <string>

#include "kernel/backend.h"

namespace ferrule {

template <class Work>
ErrorText catch_error(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

template <class Args>
Args args_of(void (*run)(const Args&, const Queue&));

/// A kernel that calls `kRun(args, queue)`.
template <auto kRun>
Kernel make_kernel(const char* name, size_t scratch_bytes = 0) {
  using Args = decltype(args_of(kRun));
  const auto run = [](const void* args, const Queue& queue) {
    return catch_error([&] { kRun(*static_cast<const Args*>(args), queue); });
  };
  return {name, run, scratch_bytes};
}

template <class Kernels, class... Args>
Kernel choose_among(TypeList<Args...> /*list*/, int args_kind, const void* args, const Queue& queue) {
  Kernel kernel;
  ((args_kind == kArgsKind<Args> ? void(kernel = Kernels::choose(*static_cast<const Args*>(args), queue)) : void()),
   ...);
  return kernel;
}

/// `Backend::choose` for a class with a static `choose(args, queue)` for every argument struct.
template <class Kernels>
Kernel choose_kernel(int args_kind, const void* args, const Queue& queue) {
  return choose_among<Kernels>(AllArgs{}, args_kind, args, queue);
}

}  // namespace ferrule
