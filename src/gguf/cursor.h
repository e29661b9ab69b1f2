#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "base/scalar.h"
#include "base/text.h"
#include "ferrule/status.h"
#include "gguf/limits.h"

namespace ferrule::gguf {

/// Thrown inside the reader, and turned into a status at its edge.
class ReadError : public std::runtime_error {
 public:
  ReadError(StatusCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  StatusCode code() const { return code_; }

 private:
  StatusCode code_;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw ReadError(StatusCode::kMalformed, text(parts...));
}

/// A name from the file, quoted, shortened, and with nothing that a terminal would act on.
inline std::string quoted(std::string_view name) {
  constexpr size_t kLongest = 80;
  std::string result = "'";
  for (const char letter : name.substr(0, kLongest)) result += letter >= ' ' && letter <= '~' ? letter : '?';
  return result + (name.size() > kLongest ? "...'" : "'");
}

/// Reads little-endian fields in order, and never past the end.
class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> bytes) : bytes_(bytes) {}

  uint64_t position() const { return position_; }

  template <class T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)));
  }

  std::string_view read_string() {
    const auto length = read<uint64_t>();
    const std::string_view string(reinterpret_cast<const char*>(take(length)), length);
    text_bytes_ += length;
    if (text_bytes_ > kMaxTextBytes) refuse("has more than ", kMaxTextBytes >> 20, " MiB of text in its header");
    return string;
  }

  /// A key, or the name of a tensor.
  std::string_view read_name() {
    const std::string_view name = read_string();
    if (name.size() > kMaxNameBytes)
      refuse("has a name of ", name.size(), " bytes, ", quoted(name), "; the limit is ", kMaxNameBytes);
    return name;
  }

  /// Reads the length of a list, and refuses one that the rest of the file is too short for.
  uint64_t read_count(const char* items, uint64_t least_bytes_each) {
    const auto count = read<uint64_t>();
    if (count > remaining() / least_bytes_each) {
      refuse("is truncated or corrupt: it lists ", count, " ", items, " with only ", remaining(), " bytes left");
    }
    return count;
  }

 private:
  uint64_t remaining() const { return bytes_.size() - position_; }

  const std::byte* take(uint64_t count) {
    if (count > remaining()) {
      refuse("is truncated: it ends at byte ", bytes_.size(), ", inside a header field of ", count, " bytes");
    }
    position_ += count;
    return bytes_.data() + position_ - count;
  }

  std::span<const std::byte> bytes_;
  uint64_t position_ = 0;
  uint64_t text_bytes_ = 0;
};

}  // namespace ferrule::gguf
