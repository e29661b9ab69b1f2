#include "ferrule/gguf.h"

#include <algorithm>
#include <tuple>

#include "boundary.h"

using namespace ferrule;
using namespace ferrule::c;

struct ferrule_gguf : GgufFile {};

namespace {

ferrule_text text_of(std::string_view view) { return {view.data(), view.size()}; }

// The kinds are the alternatives' indices.
ferrule_gguf_value value_of(const GgufValue& given) {
  ferrule_gguf_value value{};
  value.kind = static_cast<int32_t>(given.value.index());
  if (const auto* flag = std::get_if<bool>(&given.value)) value.as_bool = *flag;
  if (const auto* number = std::get_if<int64_t>(&given.value)) value.as_int = *number;
  if (const auto* number = std::get_if<uint64_t>(&given.value)) value.as_uint = *number;
  if (const auto* number = std::get_if<double>(&given.value)) value.as_float = *number;
  if (const auto* string = std::get_if<std::string_view>(&given.value)) value.as_string = text_of(*string);
  if (const auto* array = std::get_if<GgufValue::Array>(&given.value)) {
    value.as_array = reinterpret_cast<const ferrule_gguf_array*>(array);
    value.array_size = array->size();
  }
  return value;
}

ferrule_gguf_tensor tensor_of(const GgufTensor& tensor) {
  const TensorView& data = tensor.weight.data;
  const ferrule_tensor stored{data.data(),
                              static_cast<int32_t>(data.dtype()),
                              data.rank(),
                              data.shape().begin(),
                              data.strides().begin(),
                              FERRULE_CPU,
                              0};
  return {text_of(tensor.name),
          tensor.shape.size(),
          tensor.shape.begin(),
          {stored, static_cast<int32_t>(tensor.weight.type), FERRULE_LAYOUT_GGUF},
          tensor.bytes};
}

template <class T>
const T& at(const std::vector<T>& items, size_t index) {
  require(index < items.size(), "index must be below ", items.size(), ", got ", index);
  return items[index];
}

template <class T>
const T& named(const std::vector<T>& items, std::string_view T::* field, const char* what, const char* name) {
  const auto found = std::ranges::find(items, std::string_view(&given(what, name)), field);
  require(found != items.end(), "the file has no ", what, " ", name);
  return *found;
}

template <class T, class Find>
ferrule_status answer(const char* function, const char* name, T* result, const Find& find) {
  return guarded(function, [&] {
    given(name, result) = find();
    return Status();
  });
}

}  // namespace

ferrule_status ferrule_gguf_open(const char* path, ferrule_gguf** file) {
  return guarded("gguf_open", [&] {
    given("file", file) = nullptr;
    auto opened = std::make_unique<ferrule_gguf>();
    Status status = read_gguf(&given("path", path), *opened);
    if (status) *file = opened.release();
    return status;
  });
}

void ferrule_gguf_close(ferrule_gguf* file) { delete file; }

size_t ferrule_gguf_tensor_count(const ferrule_gguf* file) { return file != nullptr ? file->tensors.size() : 0; }

ferrule_status ferrule_gguf_tensor_at(const ferrule_gguf* file, size_t index, ferrule_gguf_tensor* tensor) {
  return answer("gguf_tensor_at", "tensor", tensor, [&] { return tensor_of(at(given("file", file).tensors, index)); });
}

ferrule_status ferrule_gguf_find_tensor(const ferrule_gguf* file, const char* name, ferrule_gguf_tensor* tensor) {
  return answer("gguf_find_tensor", "tensor", tensor,
                [&] { return tensor_of(named(given("file", file).tensors, &GgufTensor::name, "tensor", name)); });
}

size_t ferrule_gguf_entry_count(const ferrule_gguf* file) { return file != nullptr ? file->metadata.size() : 0; }

ferrule_status ferrule_gguf_entry_at(const ferrule_gguf* file, size_t index, ferrule_text* key,
                                     ferrule_gguf_value* value) {
  return guarded("gguf_entry_at", [&] {
    const GgufEntry& entry = at(given("file", file).metadata, index);
    std::tie(given("key", key), given("value", value)) = std::pair(text_of(entry.key), value_of(entry.value));
    return Status();
  });
}

ferrule_status ferrule_gguf_find_value(const ferrule_gguf* file, const char* key, ferrule_gguf_value* value) {
  return answer("gguf_find_value", "value", value,
                [&] { return value_of(named(given("file", file).metadata, &GgufEntry::key, "key", key).value); });
}

ferrule_status ferrule_gguf_element_at(const ferrule_gguf_array* array, size_t index, ferrule_gguf_value* value) {
  return answer("gguf_element_at", "value", value,
                [&] { return value_of(at(given("array", reinterpret_cast<const GgufValue::Array*>(array)), index)); });
}
