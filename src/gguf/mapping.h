#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace ferrule::gguf {

struct Mapping {
  std::shared_ptr<const std::byte> data;
  std::size_t size = 0;
};

/// Maps a whole file read-only. Throws `ReadError`.
Mapping map_file(const std::string& path);

}  // namespace ferrule::gguf
