// What Python reaches through ctypes, since it has no tensors. Results are JSON, valid until the thread's next query.
#include <charconv>
#include <cmath>
#include <exception>

#include "base/json.h"
#include "base/text.h"
#include "bindings/torch/settings.h"
#include "ferrule/backends.h"
#include "ferrule/cpu_quota.h"
#include "ferrule/gguf.h"

namespace ferrule::pytorch {
namespace {

template <class Items, class Append>
void append_list(std::string& json, const Items& items, const Append& append, const char* brackets = "[]") {
  json += brackets[0];
  for (const auto& item : items) {
    if (&item != std::data(items)) json += ',';
    append(json, item);
  }
  json += brackets[1];
}

void append_float(std::string& json, double number) {
  if (!std::isfinite(number)) {
    json += std::isnan(number) ? "NaN" : (number < 0 ? "-Infinity" : "Infinity");
    return;
  }
  char digits[32];
  json.append(digits, std::to_chars(digits, std::end(digits), number, std::chars_format::scientific).ptr);
}

void append_value(std::string& json, const GgufValue& value) {
  const auto append = [&]<class T>(const T& held) {
    if constexpr (std::is_same_v<T, GgufValue::Array>) {
      append_list(json, held, append_value);
    } else if constexpr (std::is_same_v<T, std::string_view>) {
      append_json_string(json, held);
    } else if constexpr (std::is_same_v<T, double>) {
      append_float(json, held);
    } else if constexpr (std::is_same_v<T, bool>) {
      json += held ? "true" : "false";
    } else {
      json += std::to_string(held);
    }
  };
  std::visit(append, value.value);
}

void append_entry(std::string& json, const GgufEntry& entry) {
  append_json_string(json, entry.key);
  json += ':';
  append_value(json, entry.value);
}

void append_tensor(std::string& json, const GgufTensor& tensor) {
  json += text(R"({"name":)", json_string(tensor.name), R"(,"qtype":)", static_cast<int>(tensor.weight.type),
               R"(,"shape":)", tensor.shape, R"(,"data_shape":)", tensor.weight.data.shape(), R"(,"dtype":")",
               tensor.weight.data.dtype(), R"(","shard":)", tensor.shard, R"(,"offset":)", tensor.offset,
               R"(,"bytes":)", tensor.bytes, "}");
}

void append_type(std::string& json, const QuantTypeInfo& info) {
  json += text(R"({"id":)", static_cast<int>(info.type), R"(,"name":")", info.name, R"(","block_size":)",
               info.block_size, R"(,"block_bytes":)", info.block_bytes, R"(,"can_dequantize":)",
               can_dequantize(info.type), R"(,"can_quantize":)", can_quantize(info.type), "}");
}

void append_backend(std::string& json, const BackendInfo& info) {
  json += text(R"({"name":)", json_string(info.name), R"(,"problem":)", json_string(info.problem), R"(,"variants":)");
  append_list(json, info.variants, append_json_string);
  json += R"(,"devices":)";
  append_list(json, info.devices, append_json_string);
  json += '}';
}

void append_file(std::string& json, const char* path) {
  GgufFile file;
  if (const Status status = read_gguf(path, file); !status) {
    json += text(R"({"error":)", json_string(status.message()), R"(,"unreadable":)",
                 status.code() == StatusCode::kUnreadable, "}");
    return;
  }
  json += R"({"paths":)";
  append_list(json, file.paths, append_json_string);
  json += R"(,"metadata":)";
  append_list(json, file.metadata, append_entry, "{}");
  json += R"(,"tensors":)";
  append_list(json, file.tensors, append_tensor);
  json += '}';
}

// Null means that memory ran out.
template <class Append>
const char* answer(const Append& append) noexcept {
  static thread_local std::string json;
  try {
    std::string fresh;
    append(fresh);
    json.swap(fresh);
    return json.c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

extern "C" {

FERRULE_API const char* ferrule_py_quant_types() {
  return answer([](std::string& json) { append_list(json, quant_types(), append_type); });
}

FERRULE_API const char* ferrule_py_backends() {
  return answer([](std::string& json) { append_list(json, backends(), append_backend); });
}

FERRULE_API const char* ferrule_py_backend(const char* name) {
  return answer([&](std::string& json) { append_backend(json, backend_info(name)); });
}

FERRULE_API const char* ferrule_py_read_gguf(const char* path) {
  return answer([&](std::string& json) { append_file(json, path); });
}

FERRULE_API const char* ferrule_py_cpu_quota(const char* root) {
  return answer([&](std::string& json) {
    const std::optional<int> quota = cpu_quota(root);
    json = quota ? std::to_string(*quota) : "null";
  });
}

FERRULE_API void ferrule_py_set_backend(const char* name) { settings().backend = name; }

FERRULE_API void ferrule_py_set_batch_invariant(int is_on) { settings().batch_invariant = is_on != 0; }

FERRULE_API void ferrule_py_set_tracer(Settings::OnCall on_call) { settings().on_call = on_call; }
}

}  // namespace ferrule::pytorch
