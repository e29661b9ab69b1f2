#pragma once

#include "ferrule/gguf.h"

namespace ferrule::gguf {

/// Parses the bytes of one file. The result points into them. Throws `ReadError`.
GgufFile parse_shard(std::span<const std::byte> bytes);

}  // namespace ferrule::gguf
