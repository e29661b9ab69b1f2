// A libFuzzer target for the GGUF reader; see `make fuzz`.
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "gguf/cursor.h"
#include "gguf/shard.h"

namespace {

using namespace ferrule;

/// From the heap, where the sanitizer sees a read past the end. Every tensor must lie inside the bytes.
void parse(std::span<const std::byte> bytes) {
  try {
    for (const GgufTensor& tensor : gguf::parse_shard(bytes).tensors) {
      const TensorView& view = tensor.weight.data;
      const bool inside = tensor.offset <= bytes.size() && tensor.bytes <= bytes.size() - tensor.offset;
      const bool agrees = view.element_count() * size_of(view.dtype()) == static_cast<int64_t>(tensor.bytes);
      if (!inside || !agrees || (tensor.bytes > 0 && view.data() != &bytes[tensor.offset])) std::abort();
    }
  } catch (const gguf::ReadError& error) {
    if (error.code() != StatusCode::kMalformed) std::abort();
  }
}

/// An input with several magics is the shards of a split model, in the working folder.
void read_as_shards(std::string_view bytes) {
  constexpr size_t kMostShards = 9;
  std::vector<std::string_view> shards;
  while (!bytes.empty() && shards.size() < kMostShards) {
    shards.push_back(bytes.substr(0, bytes.find("GGUF", 1)));
    bytes.remove_prefix(shards.back().size());
  }
  if (shards.size() < 2) return;
  const auto path = [&](size_t index) { return text("shard-0000", index + 1, "-of-0000", shards.size(), ".gguf"); };
  for (size_t i = 0; i < shards.size(); ++i) std::ofstream(path(i), std::ios::binary) << shards[i];
  GgufFile file;
  if (read_gguf(path(shards.size() - 1), file)) {
    for (const GgufTensor& tensor : file.tensors) {
      if (tensor.shard >= file.paths.size()) std::abort();
    }
  }
  for (size_t i = 0; i < shards.size(); ++i) std::filesystem::remove(path(i));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  parse(std::as_bytes(std::span(data, size)));
  read_as_shards({reinterpret_cast<const char*>(data), size});
  return 0;
}
