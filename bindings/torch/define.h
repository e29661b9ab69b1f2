// Registers a function as an op of PyTorch.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <string_view>
#include <type_traits>

#include "base/text.h"
#include "bindings/torch/tensors.h"

namespace ferrule::pytorch {

using Library = torch::stable::detail::StableLibrary;
using BoxedFunction = void(StableIValue* stack, uint64_t arguments, uint64_t results);

void define_boxed(const char* space, const std::string& schema, BoxedFunction* function);

[[noreturn]] void refuse_none(std::string_view schema, int position);

template <auto kFunction>
struct Op;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Op<kFunction> {
  static inline std::string_view schema;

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
void define(const std::string& schema, const char* space = "ferrule") {
  static const std::string kept = schema;
  Op<kFunction>::schema = kept;
  define_boxed(space, schema, TORCH_BOX(&Op<kFunction>::call));
}

/// An op that returns one or two tensors, and its form `name_into`, which is given them as `outputs`. Only the first
/// takes `sizing`, the arguments that say what to allocate.
template <auto kAllocating, auto kInto>
void define_both(std::string_view name, std::string_view outputs, std::string_view inputs,
                 std::string_view sizing = {}) {
  const char* results = outputs.find(',') == std::string_view::npos ? "Tensor" : "(Tensor, Tensor)";
  define<kAllocating>(text(name, "(", inputs, sizing.empty() ? "" : ", ", sizing, ") -> ", results));
  define<kInto>(text(name, "_into(", outputs, ", ", inputs, ") -> ()"));
}

}  // namespace ferrule::pytorch
