// Builds error messages.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "ferrule/tensor.h"

namespace ferrule {

inline void append_text(std::string& text, std::string_view part) { text += part; }
inline void append_text(std::string& text, DType dtype) { text += name_of(dtype); }

template <class Number>
  requires std::is_arithmetic_v<Number>
void append_text(std::string& text, Number number) {
  text += std::to_string(number);
}

inline void append_text(std::string& text, const Dims& dims) {
  text += '[';
  for (int axis = 0; axis < dims.size(); ++axis) text += (axis > 0 ? ", " : "") + std::to_string(dims[axis]);
  text += ']';
}

inline void append_text(std::string& text, Device device) {
  if (device.type == DeviceType::kCpu) {
    text += "cpu";
  } else if (device.type == DeviceType::kOther) {
    text += "another kind of device";
  } else {
    text += device.type == DeviceType::kCuda ? "cuda:" : device.type == DeviceType::kXpu ? "xpu:" : "npu:";
    text += std::to_string(device.index);
  }
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  (append_text(result, parts), ...);
  return result;
}

}  // namespace ferrule
