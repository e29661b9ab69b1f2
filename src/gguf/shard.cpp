#include "gguf/shard.h"

#include "gguf/metadata.h"

namespace ferrule::gguf {
namespace {

constexpr uint64_t kDefaultAlignment = 32;
constexpr uint64_t kMaxAlignment = uint64_t{1} << 32;

// A name's length, a rank, a type and an offset.
constexpr uint64_t kLeastTensorBytes = 8 + 4 + 4 + 8;

// Leaves room to multiply by the bytes of a block.
constexpr uint64_t kMaxTensorValues = uint64_t{1} << 52;

void read_signature(Cursor& cursor, std::span<const std::byte> bytes) {
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (start.empty()) refuse("is empty");
  if (start.starts_with("version https://git-lfs")) {
    refuse("is a Git LFS pointer, not the model; fetch the model with `git lfs pull`");
  }
  if (!std::string_view("GGUF").starts_with(start.substr(0, 4))) {
    refuse("is not a GGUF file: it starts with ", quoted(start.substr(0, 4)), " where the magic 'GGUF' belongs");
  }
  cursor.read<uint32_t>();
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && version % 0x10000 == 0) refuse("is a big-endian GGUF file; only little-endian ones can be read");
  if (version != 2 && version != 3) refuse("has GGUF version ", version, "; only versions 2 and 3 can be read");
}

Dims read_shape(Cursor& cursor, std::string_view name) {
  const auto rank = cursor.read<uint32_t>();
  if (rank > kMaxRank) refuse("gives tensor ", quoted(name), " ", rank, " dimensions; the limit is ", kMaxRank);
  int64_t sizes[kMaxRank];
  uint64_t values = 1;  // With empty axes as 1, so that the strides cannot overflow either.
  for (uint32_t axis = rank; axis-- > 0;) {
    const auto size = cursor.read<uint64_t>();
    if (size > kMaxTensorValues / values) refuse("gives tensor ", quoted(name), " an impossibly large shape");
    values *= max_of<uint64_t>(size, 1);
    sizes[axis] = static_cast<int64_t>(size);
  }
  return Dims(std::span<const int64_t>(sizes, rank));
}

// The offset is still relative to the start of the data, and the view has no address.
GgufTensor read_tensor(Cursor& cursor) {
  const std::string_view name = cursor.read_name();
  const Dims shape = read_shape(cursor, name);
  const auto type_id = cursor.read<uint32_t>();
  const QuantTypeInfo* info = info_of(static_cast<QuantType>(type_id));
  if (info == nullptr) refuse("gives tensor ", quoted(name), " the unknown type ", type_id);

  const int64_t width = shape.size() > 0 ? shape[-1] : 1;
  if (width % info->block_size != 0) {
    refuse("gives tensor ", quoted(name), " rows of ", width, " values, which is not whole ", info->name, " blocks of ",
           info->block_size);
  }
  Dims stored = shape;
  if (info->block_size > 1) stored[-1] = width / info->block_size * info->block_bytes;
  const TensorView view = TensorView::contiguous(nullptr, info->dtype, stored);
  const auto bytes = static_cast<uint64_t>(view.element_count() * size_of(info->dtype));
  return {name, shape, {view, info->type}, 0, cursor.read<uint64_t>(), bytes};
}

void locate(GgufTensor& tensor, std::span<const std::byte> bytes, uint64_t data_start) {
  if (tensor.bytes == 0) {
    tensor.offset = 0;
    return;
  }
  const uint64_t data_bytes = bytes.size() - min_of<uint64_t>(data_start, bytes.size());
  if (tensor.offset > data_bytes || tensor.bytes > data_bytes - tensor.offset) {
    refuse("is truncated: it has ", data_bytes, " bytes of data, and tensor ", quoted(tensor.name), " needs ",
           tensor.bytes, " at offset ", tensor.offset);
  }
  tensor.offset += data_start;
  TensorView& view = tensor.weight.data;
  view = TensorView::contiguous(&bytes[tensor.offset], view.dtype(), view.shape());
}

}  // namespace

GgufFile parse_shard(std::span<const std::byte> bytes) {
  Cursor cursor(bytes);
  read_signature(cursor, bytes);
  const uint64_t tensor_count = cursor.read_count("tensors", kLeastTensorBytes);
  if (tensor_count > kMaxTensors) refuse("lists ", tensor_count, " tensors; the limit is ", kMaxTensors);

  GgufFile file;
  file.metadata = read_metadata(cursor, cursor.read_count("metadata keys", kLeastEntryBytes));
  for (uint64_t i = 0; i < tensor_count; ++i) file.tensors.push_back(read_tensor(cursor));

  const uint64_t alignment = find_count(file.metadata, "general.alignment").value_or(kDefaultAlignment);
  if (alignment == 0 || alignment > kMaxAlignment) refuse("has the impossible general.alignment ", alignment);
  for (GgufTensor& tensor : file.tensors) locate(tensor, bytes, round_up(cursor.position(), alignment));
  return file;
}

}  // namespace ferrule::gguf
