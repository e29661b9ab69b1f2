// Registers a function as an op of PyTorch.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string_view>
#include <type_traits>

#include "bindings/torch/tensors.h"

namespace ferrule::pytorch {

using Library = torch::stable::detail::StableLibrary;
using BoxedFunction = void(StableIValue* stack, uint64_t arguments, uint64_t results);

void define_boxed(const char* space, const char* schema, BoxedFunction* function);

[[noreturn]] void refuse_none(std::string_view schema, int position);

template <auto kFunction>
struct Op;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Op<kFunction> {
  static inline const char* schema = nullptr;

  /// PyTorch lets None pass for any tensor, and prints a stack trace once it is used.
  static Result call(Parameters... arguments) {
    int position = 0;
    const auto check = [&]<class T>(const T& argument) {
      if constexpr (std::is_same_v<T, Tensor>) {
        if (!argument.defined()) refuse_none(schema, position);
      }
      ++position;
    };
    (check(arguments), ...);
    return kFunction(std::forward<Parameters>(arguments)...);
  }
};

template <auto kFunction>
void define(const char* schema, const char* space = "ferrule") {
  Op<kFunction>::schema = schema;
  define_boxed(space, schema, TORCH_BOX(&Op<kFunction>::call));
}

}  // namespace ferrule::pytorch
