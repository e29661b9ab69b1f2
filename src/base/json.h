#pragma once

#include <string>
#include <string_view>

namespace ferrule {

/// Appends a JSON string. Bytes above ASCII pass through as they are.
inline void append_json_string(std::string& json, std::string_view value) {
  constexpr char kHex[] = "0123456789abcdef";
  json += '"';
  for (const char letter : value) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20) {
      json += {'\\', 'u', '0', '0', kHex[byte >> 4], kHex[byte & 15]};
    } else {
      if (letter == '"' || letter == '\\') json += '\\';
      json += letter;
    }
  }
  json += '"';
}

inline std::string json_string(std::string_view value) {
  std::string json;
  append_json_string(json, value);
  return json;
}

}  // namespace ferrule
