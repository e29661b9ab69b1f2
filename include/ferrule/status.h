#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace ferrule {

enum class StatusCode : std::uint8_t {
  kOk = 0,
  kInvalidArgument = 1,  // Nothing was written.
  kNoKernel = 2,         // The arguments are valid, but no back end can run them on that device.
  kFailed = 3,           // A kernel or a device reported an error.
  kUnreadable = 4,       // A file could not be opened.
  kMalformed = 5,        // A file's contents are not valid.
};

/// The outcome of a call. True on success.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  explicit operator bool() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

}  // namespace ferrule
