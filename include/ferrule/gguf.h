#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ferrule/quant.h"

namespace ferrule {

/// A metadata value. Numbers are widened, and strings point into the mapped file.
struct GgufValue {
  using Array = std::vector<GgufValue>;
  std::variant<bool, std::int64_t, std::uint64_t, double, std::string_view, Array> value;
};

struct GgufEntry {
  std::string_view key;
  GgufValue value;
};

struct GgufTensor {
  std::string_view name;
  Dims shape;  // In values, outermost axis first.
  Weight weight;
  std::size_t shard = 0;     // Its file, as an index into `GgufFile::paths`.
  std::uint64_t offset = 0;  // From the start of that file.
  std::uint64_t bytes = 0;
};

/// A model's files, mapped read-only. Its strings and tensors are valid while it or a copy of it lives.
struct GgufFile {
  std::vector<std::string> paths;
  std::vector<GgufEntry> metadata;  // A split model's is that of its first shard.
  std::vector<GgufTensor> tensors;
  std::vector<std::shared_ptr<const std::byte>> mappings;
};

/// Opens a GGUF file of version 2 or 3, or a split model from the path of any shard.
FERRULE_API Status read_gguf(const std::string& path, GgufFile& file);

}  // namespace ferrule
