#include "gguf/metadata.h"

#include <algorithm>
#include <unordered_set>

namespace ferrule::gguf {
namespace {

enum ValueType : uint8_t {
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUInt64,
  kInt64,
  kFloat64,
};
constexpr uint64_t kLeastBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

class ValueReader {
 public:
  explicit ValueReader(Cursor& cursor) : cursor_(cursor) {}

  GgufEntry read_entry() {
    key_ = cursor_.read_name();
    spend(1);
    return {key_, read_value(read_type(), 0)};
  }

 private:
  ValueType read_type() {
    const auto type = cursor_.read<uint32_t>();
    if (type > kFloat64) refuse("has the unknown value type ", type, " at key ", quoted(key_));
    return static_cast<ValueType>(type);
  }

  void spend(uint64_t values) {
    if (values > values_left_) refuse("has more than ", kMaxValues, " metadata values, at key ", quoted(key_));
    values_left_ -= values;
  }

  template <class Stored, class Widened>
  GgufValue read_number() {
    return {static_cast<Widened>(cursor_.read<Stored>())};
  }

  GgufValue read_array(int nesting) {
    if (nesting >= kMaxNesting) refuse("nests arrays more than ", kMaxNesting, " deep at key ", quoted(key_));
    const ValueType type = read_type();
    const uint64_t count = cursor_.read_count("array elements", kLeastBytes[type]);
    spend(count);
    GgufValue::Array items;
    items.reserve(count);
    for (uint64_t i = 0; i < count; ++i) items.push_back(read_value(type, nesting + 1));
    return {std::move(items)};
  }

  GgufValue read_value(ValueType type, int nesting) {
    // clang-format off
    switch (type) {
      case kUInt8: return read_number<uint8_t, uint64_t>();
      case kUInt16: return read_number<uint16_t, uint64_t>();
      case kUInt32: return read_number<uint32_t, uint64_t>();
      case kUInt64: return read_number<uint64_t, uint64_t>();
      case kInt8: return read_number<int8_t, int64_t>();
      case kInt16: return read_number<int16_t, int64_t>();
      case kInt32: return read_number<int32_t, int64_t>();
      case kInt64: return read_number<int64_t, int64_t>();
      case kFloat32: return read_number<float, double>();
      case kFloat64: return read_number<double, double>();
      case kBool: return read_number<uint8_t, bool>();
      case kString: return {cursor_.read_string()};
      case kArray: break;
    }
    // clang-format on
    return read_array(nesting);
  }

  Cursor& cursor_;
  std::string_view key_;
  uint64_t values_left_ = kMaxValues;
};

}  // namespace

std::vector<GgufEntry> read_metadata(Cursor& cursor, uint64_t count) {
  if (count > kMaxKeys) refuse("lists ", count, " metadata keys; the limit is ", kMaxKeys);
  ValueReader reader(cursor);
  std::vector<GgufEntry> metadata;
  std::unordered_set<std::string_view> keys;
  for (uint64_t i = 0; i < count; ++i) {
    metadata.push_back(reader.read_entry());
    if (!keys.insert(metadata.back().key).second) refuse("has the key ", quoted(metadata.back().key), " twice");
  }
  return metadata;
}

std::optional<uint64_t> find_count(const std::vector<GgufEntry>& metadata, std::string_view key) {
  const auto entry = std::ranges::find(metadata, key, &GgufEntry::key);
  if (entry == metadata.end()) return std::nullopt;
  if (const auto* number = std::get_if<uint64_t>(&entry->value.value)) return *number;
  const auto* number = std::get_if<int64_t>(&entry->value.value);
  if (number == nullptr || *number < 0) refuse("has a value of ", key, " that is not a count");
  return *number;
}

}  // namespace ferrule::gguf
