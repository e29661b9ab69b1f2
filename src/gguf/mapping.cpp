#include "gguf/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "gguf/cursor.h"

namespace ferrule::gguf {
namespace {

[[noreturn]] void cannot_open(const std::string& reason) {
  throw ReadError(StatusCode::kUnreadable, "cannot be opened: " + reason);
}

std::string last_error() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Descriptor(const std::string& path) : number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number_ < 0) cannot_open(last_error());
  }
  ~Descriptor() { close(number_); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }

 private:
  int number_;
};

}  // namespace

Mapping map_file(const std::string& path) {
  const Descriptor file(path);
  struct stat status{};
  if (fstat(file.number(), &status) != 0) cannot_open(last_error());
  if (!S_ISREG(status.st_mode)) cannot_open(S_ISDIR(status.st_mode) ? "it is a directory" : "it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) cannot_open(last_error());
  return {{static_cast<std::byte*>(address), [size](std::byte* data) { munmap(data, size); }}, size};
}

}  // namespace ferrule::gguf
