// Opens a file, and joins the shards of a split model.
#include <new>
#include <unordered_set>

#include "gguf/mapping.h"
#include "gguf/metadata.h"
#include "gguf/shard.h"

namespace ferrule {
namespace {

using gguf::find_count;
using gguf::kMaxShards;
using gguf::kMaxTensors;
using gguf::refuse;

struct Split {
  uint64_t index;
  uint64_t count;

  static Split of(const GgufFile& file) {
    return {find_count(file.metadata, "split.no").value_or(0), find_count(file.metadata, "split.count").value_or(1)};
  }

  // "-00002-of-00003.gguf"
  std::string suffix() const { return text("-", five_digits(index + 1), "-of-", five_digits(count), ".gguf"); }

  friend bool operator==(const Split&, const Split&) = default;

 private:
  static std::string five_digits(uint64_t number) {
    const std::string digits = text(number);
    return std::string(5 - min_of<size_t>(digits.size(), 5), '0') + digits;
  }
};

class ModelReader {
 public:
  GgufFile read(const std::string& path) {
    GgufFile given = open(path);
    const Split split = Split::of(given);
    if (split.count <= 1) {
      append(given);
      return std::move(model_);
    }
    given = {};
    if (split.count > kMaxShards) refuse("claims to have ", split.count, " shards; the limit is ", kMaxShards);
    if (split.index >= split.count) refuse("claims to be shard ", split.index + 1, " of ", split.count);
    if (!path.ends_with(split.suffix())) {
      refuse("is a shard, so its name must end in ", split.suffix(), " for the other shards to be found");
    }
    const std::string stem = path.substr(0, path.size() - split.suffix().size());
    for (Split part{0, split.count}; part.index < part.count; ++part.index) {
      GgufFile shard = open(stem + part.suffix(), "shard ");
      if (Split::of(shard) != part) refuse("is not shard ", part.index + 1, " of ", part.count, ", as its name says");
      append(shard);
    }
    subject_ = path;
    const uint64_t listed = find_count(model_.metadata, "split.tensors.count").value_or(model_.tensors.size());
    if (listed != model_.tensors.size()) {
      refuse("belongs to a model of ", listed, " tensors, but its shards hold ", model_.tensors.size());
    }
    return std::move(model_);
  }

  /// The file that an error is about.
  const std::string& subject() const { return subject_; }

 private:
  GgufFile open(const std::string& path, const char* role = "") {
    subject_ = role + path;
    const gguf::Mapping mapping = gguf::map_file(path);
    GgufFile file = gguf::parse_shard({mapping.data.get(), mapping.size});
    file.paths = {path};
    file.mappings = {mapping.data};
    return file;
  }

  void append(GgufFile& shard) {
    if (model_.paths.empty()) model_.metadata = std::move(shard.metadata);
    if (model_.tensors.size() + shard.tensors.size() > kMaxTensors)
      refuse("brings the model to more than ", kMaxTensors, " tensors");
    for (GgufTensor& tensor : shard.tensors) {
      if (!names_.insert(tensor.name).second) refuse("repeats the tensor name ", gguf::quoted(tensor.name));
      tensor.shard = model_.paths.size();
      model_.tensors.push_back(std::move(tensor));
    }
    model_.paths.push_back(shard.paths[0]);
    model_.mappings.push_back(shard.mappings[0]);
  }

  GgufFile model_;
  std::unordered_set<std::string_view> names_;
  std::string subject_;
};

}  // namespace

Status read_gguf(const std::string& path, GgufFile& file) {
  ModelReader reader;
  try {
    file = reader.read(path);
    return {};
  } catch (const gguf::ReadError& error) {
    return {error.code(), text("read_gguf: ", reader.subject(), " ", error.what())};
  } catch (const std::bad_alloc&) {
    return {StatusCode::kUnreadable, text("read_gguf: ", reader.subject(), " cannot be read: out of memory")};
  }
}

}  // namespace ferrule
