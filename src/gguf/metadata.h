#pragma once

#include <optional>

#include "ferrule/gguf.h"
#include "gguf/cursor.h"

namespace ferrule::gguf {

/// A key's length, a type, and a value of one byte.
inline constexpr uint64_t kLeastEntryBytes = 8 + 4 + 1;

std::vector<GgufEntry> read_metadata(Cursor& cursor, uint64_t count);

/// The value of a key that must be a whole number of at least 0, if the key is there.
std::optional<uint64_t> find_count(const std::vector<GgufEntry>& metadata, std::string_view key);

}  // namespace ferrule::gguf
