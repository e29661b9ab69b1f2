// What the mock's other libraries need of its libascendcl.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "base/text.h"
#include "tests/cpp/ascend/mock/controls.h"

#pragma GCC visibility push(default)

namespace ferrule::mock_cann {

// CANN's codes.
inline constexpr int kInvalidRuntimeArgument = 107000;
inline constexpr int kInvalidDevice = 107001;
inline constexpr int kNoContext = 107002;
inline constexpr int kStreamNotInContext = 107003;
inline constexpr int kNullArgument = 161001;
inline constexpr int kInvalidArgument = 161002;
inline constexpr int kInnerError = 561000;

struct Refusal : std::runtime_error {
  Refusal(int code, const std::string& message) : std::runtime_error(message), code(code) {}

  int code;
};

template <class... Parts>
void require(bool holds, int code, const Parts&... parts) {
  if (!holds) throw Refusal{code, text(parts...)};
}

/// Runs the body of one of CANN's functions under the mock's lock. A refusal becomes its code and the recent message.
int answer(const std::function<void()>& body);

/// Refuses if `Controls::calls_before_fault` has run out.
void count_down_to_fault();

/// Refuses unless CANN is started and the thread has a device.
void require_device();

/// Where the contents of device memory are kept. The bytes must be within one allocation on the current device.
std::byte* contents_of(uintptr_t address, size_t bytes);

/// The work runs only when something waits for the stream.
void enqueue(aclrtStream stream, std::function<void()> work);

}  // namespace ferrule::mock_cann

#pragma GCC visibility pop
