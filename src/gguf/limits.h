// What the reader refuses, however large the file is. Together these bound its memory.
#pragma once

#include <cstdint>

namespace ferrule::gguf {

/// Real files nest arrays at most twice. The limit keeps a corrupt one from exhausting the stack.
inline constexpr int kMaxNesting = 16;
/// A parsed value takes 32 bytes. The largest vocabularies need about a million.
inline constexpr std::uint64_t kMaxValues = 1 << 22;
inline constexpr std::uint64_t kMaxKeys = 1 << 16;
/// The format's own limit for keys.
inline constexpr std::uint64_t kMaxNameBytes = 65535;
inline constexpr std::uint64_t kMaxTextBytes = 64 << 20;
/// In all shards. The largest models have a few thousand.
inline constexpr std::uint64_t kMaxTensors = 1 << 18;
/// ggml writes at most 4 axes.
inline constexpr std::uint32_t kMaxRank = 8;
/// A shard's name has five digits.
inline constexpr std::uint64_t kMaxShards = 99999;

}  // namespace ferrule::gguf
