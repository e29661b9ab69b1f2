// The tail of a Qwen3.5 layer, as an engine would run it: the gated norm of each head, then the output projection.
//
//     layer model.gguf
#include <ferrule/gguf.h>
#include <ferrule/norm.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

using namespace ferrule;

namespace {

void check(const Status& status) {
  if (!status) throw std::runtime_error(status.message());
}

const GgufTensor& find(const GgufFile& file, std::string_view name, int rank) {
  const auto found = std::ranges::find(file.tensors, name, &GgufTensor::name);
  if (found == file.tensors.end() || found->shape.size() != rank || found->bytes == 0)
    throw std::runtime_error("the file lacks " + std::string(name));
  return *found;
}

TensorView floats(const std::vector<float>& values, const Dims& shape) {
  return TensorView::contiguous(values.data(), DType::kFloat32, shape);
}

void run(const char* path) {
  GgufFile file;
  check(read_gguf(path, file));
  const GgufTensor& norm = find(file, "blk.0.ssm_norm.weight", 1);
  const GgufTensor& projection = find(file, "blk.0.ssm_out.weight", 2);

  // At load: the weight in its fastest layout, and buffers for a step.
  std::vector<std::byte> bytes(projection.bytes);
  const Weight& stored = projection.weight;
  const Weight packed{TensorView::contiguous(bytes.data(), stored.data.dtype(), stored.data.shape()), stored.type,
                      packed_layout({}, stored)};
  check(pack({}, packed.data, packed.layout, stored));

  const int64_t hidden = projection.shape[0];
  const int64_t inner = projection.shape[1];
  const Dims by_head{inner / norm.shape[0], norm.shape[0]};
  std::vector<float> x(inner), gate(inner), normed(inner), out(hidden);
  const auto step = [&](const Context& context) {
    const Status status =
        gated_rms_norm(context, floats(normed, by_head), floats(x, by_head), floats(gate, by_head), norm.weight.data);
    return status ? quantized_matmul(context, floats(out, {1, hidden}), floats(normed, {1, inner}), packed) : status;
  };

  std::size_t needed = 0;
  check(workspace_bytes({}, needed, step));
  std::vector<std::byte> workspace(needed);
  Recording recording;
  check(step({.workspace = workspace, .recording = &recording}));

  // For each token: new values in the same buffers, and no checks or choice of kernels.
  for (int token = 1; token <= 2; ++token) {
    for (int64_t i = 0; i < inner; ++i) {
      x[i] = std::sin(static_cast<float>(token * i));
      gate[i] = std::cos(static_cast<float>(i));
    }
    check(recording.replay({}));
    for (int64_t i = 0; i < std::min<int64_t>(hidden, 8); ++i) std::printf("%.4f ", out[i]);
    std::puts("");
  }
}

}  // namespace

int main(int count, char** words) {
  try {
    if (count != 2) throw std::runtime_error("usage: layer MODEL.gguf");
    run(words[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
