// The parts of the C++ API that the conformance suite leaves out, since they are no op's result.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <thread>

#include "bindings/torch/xpu_shim.h"
#include "conformance/expect.h"
#include "ferrule/backends.h"
#include "ferrule/gguf.h"
#include "ferrule/norm.h"
#include "ferrule/quant.h"
#include "kernel/rows.h"
#include "tests/cpp/graph_test.h"

namespace ferrule::conformance {
namespace {

using enum DType;

class OwnThreads final : public Threads {
 public:
  explicit OwnThreads(int count) : count_(count) {}

  int count() const override { return count_; }
  void run(int workers, Worker worker, void* state) const override {
    ++runs_;
    std::vector<std::jthread> threads(workers);
    for (std::jthread& thread : threads) thread = std::jthread(worker, state);
  }
  int runs() const { return runs_; }

 private:
  int count_;
  mutable int runs_ = 0;
};

std::vector<float> ramp(size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i));
  return values;
}

void callers_threads_are_used_and_change_no_bit() {
  const std::vector<float> x = ramp(size_t{300} * 1000);
  const auto norm_on = [&](const OwnThreads& threads) {
    std::vector<float> y(x.size());
    expect_ok(rms_norm({.threads = &threads}, TensorView::contiguous(y.data(), kFloat32, {300, 1000}),
                       TensorView::contiguous(x.data(), kFloat32, {300, 1000}), std::nullopt));
    return y;
  };
  const OwnThreads five(5);
  expect(norm_on(five) == norm_on(OwnThreads(1)), "the results differ");
  expect(five.runs() == 1, "the pool ran ", five.runs(), " times");
}

class OneAfterAnother final : public Threads {
 public:
  int count() const override { return 4; }
  void run(int workers, Worker worker, void* state) const override {
    for (int i = 0; i < workers; ++i) worker(state);
  }
};

void a_replay_enters_the_pool_once_and_changes_no_bit() {
  const auto chain = [](const Context& context, std::vector<float>& values) {
    const auto x = TensorView::contiguous(values.data(), kFloat32, {300, 1000});
    const auto weight = TensorView::contiguous(values.data() + 300'000, kFloat32, {1000});
    for (int step = 0; step < 20; ++step) expect_ok(rms_norm(context, x, x, weight));
  };
  const std::vector<float> start = ramp(301'000);
  std::vector<float> expected = start;
  chain({}, expected);

  std::vector<float> values = start;
  Recording recording;
  chain({.recording = &recording}, values);
  const OwnThreads seven(7);
  const OneAfterAnother serial;
  for (const Threads* threads : std::initializer_list<const Threads*>{&seven, &serial, nullptr}) {
    std::ranges::copy(start, values.begin());
    expect_ok(recording.replay({.threads = threads}));
    expect(values == expected, "the results differ");
  }
  expect(seven.runs() == 1, "the pool ran ", seven.runs(), " times");
}

void a_product_leaves_the_threads_amx_tiles_configured_as_they_were() {
#ifdef __x86_64__
  if (backend_info("cpu").variants.front() != "amx") return void(std::puts("SKIP  this processor has no AMX tiles"));
  constexpr int64_t kSide = 128;  // Enough tokens for the AMX kernel.
  const auto square = [](const std::vector<float>& values) {
    return TensorView::contiguous(values.data(), kFloat32, {kSide, kSide});
  };
  const std::vector<float> x = ramp(kSide * kSide);
  std::vector<float> y(x.size());
  std::vector<uint8_t> blocks(x.size() / 32 * 34);
  const Weight weight{TensorView::contiguous(blocks.data(), kUInt8, {kSide, kSide / 32 * 34}), QuantType::kQ8_0};
  expect_ok(quantize({}, weight.data, square(x), weight.type));

  const OneAfterAnother this_thread;
  const auto product = [&](const Context& context) { return quantized_matmul(context, square(y), square(x), weight); };
  size_t needed = 0;
  expect_ok(workspace_bytes({.threads = &this_thread}, needed, product));
  std::vector<std::byte> workspace(needed);

  using TileConfig = std::array<uint8_t, 64>;
  TileConfig one_small_tile{1};
  one_small_tile[16] = 32;  // Its bytes in a row, and its rows.
  one_small_tile[48] = 8;
  for (const TileConfig& before : {one_small_tile, TileConfig{}}) {
    TileConfig after{};
    asm volatile("ldtilecfg %0" : : "m"(before) : "memory");
    expect_ok(product({.threads = &this_thread, .workspace = workspace}));
    asm volatile("sttilecfg %0" : "=m"(after) : : "memory");
    expect(after == before, "the tiles' configuration changed");
  }
#endif
}

void divisors_are_exact_up_to_their_limit() {
  for (const uint32_t value : {1U, 2U, 3U, 7U, 640U, 65535U, 65537U, 0x40000001U, 0x7fffffffU}) {
    const uint32_t last_multiple = 0x7fffffffU / value * value;
    for (const uint32_t number : {0U, value - 1, value, last_multiple - 1, last_multiple, 0x7fffffffU}) {
      expect(Divisor::of(value).divide(number) == number / value, number, " / ", value);
    }
  }
}

void dims_hold_any_rank() {
  Dims dims;
  for (int size = 1; size <= 20; ++size) dims.push_back(size);
  Dims copy = dims;
  copy[-1] = 0;
  expect(dims.size() == 20 && dims[0] == 1 && dims[-1] == 20 && copy[-2] == 19 && copy != dims, "got ", dims, copy);
}

void bad_views_and_back_ends_are_refused() {
  float values[4] = {};
  const auto x = TensorView::contiguous(values, kFloat32, {4});
  const auto refuses = [&](const Context& context, const TensorView& input, std::string_view message) {
    expect_error(rms_norm(context, x, input, std::nullopt), StatusCode::kInvalidArgument, message);
  };
  refuses({}, TensorView::contiguous(nullptr, kFloat32, {4}), "x must have data");
  refuses({}, TensorView::contiguous(reinterpret_cast<char*>(values) + 1, kFloat32, {4}), "x must be aligned");
  refuses({}, {values, kFloat32, {4}, {}}, "x must have a stride for each axis");
  refuses({}, {values, kFloat32, {4}, {-1}}, "no negative size or stride");
  refuses({}, TensorView::contiguous(values, kFloat32, {4}, {DeviceType::kCuda, 1}), "device of x (cuda:1), got cpu");
  refuses({.backend = "abacus"}, x, "there is no back end 'abacus'");
  refuses({.backend = "cpu:mmx"}, x, "it has no variant 'mmx'");
  refuses({.backend = "cuda"}, x, "cannot reach tensors on the cpu");
}

void every_back_end_runs_or_says_why_not() {
  for (const BackendInfo& info : backends()) expect(info.variants.empty() != info.problem.empty(), info.name);
  expect(backend_info("cpu").variants.back() == "portable", "the portable kernels are missing");
}

void the_xpu_queue_is_that_of_the_tensors_device() {
  static int32_t current = 0;
  static int queues[2];
  const pytorch::XpuShim shim{[](int32_t* index) { return *index = current, 0; },
                              [](const int32_t& index) { return index < 2 ? (current = index, 0) : 1; },
                              [](void** queue) { return *queue = &queues[current], 0; }};
  expect(shim.current_queue(1) == &queues[1] && current == 0, "wrong queue, or the current device changed");
  expect(shim.current_queue(0) == &queues[0], "wrong queue");
  expect(shim.current_queue(2) == nullptr && pytorch::XpuShim{}.current_queue(0) == nullptr, "a failure gave a queue");
}

void a_gguf_tensor_goes_straight_into_an_op() {
  std::string bytes = "GGUF";
  const auto append = [&](auto number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof(number)); };
  append(uint32_t{3});  // The version, 1 tensor, no keys.
  append(uint64_t{1});
  append(uint64_t{0});
  append(uint64_t{1});  // "w", Q8_0 [32] at offset 0.
  bytes += 'w';
  append(uint32_t{1});
  append(uint64_t{32});
  append(uint32_t{8});
  append(uint64_t{0});
  bytes.resize(64);
  append(uint16_t{0x4000});  // A scale of 2, and codes of 3.
  bytes.append(32, 3);

  const auto path = std::filesystem::temp_directory_path() / text("ferrule-", getpid(), ".gguf");
  std::ofstream(path, std::ios::binary) << bytes;
  GgufFile file;
  const Status status = read_gguf(path, file);
  std::filesystem::remove(path);
  expect_ok(status);
  std::vector<float> values(32);
  expect_ok(dequantize({}, TensorView::contiguous(values.data(), kFloat32, {32}), file.tensors.at(0).weight));
  expect(file.tensors[0].name == "w" && values == std::vector<float>(32, 6), "the tensor is wrong");
  expect_error(read_gguf(path, file), StatusCode::kUnreadable, "No such file");
}

}  // namespace
}  // namespace ferrule::conformance

int main() {
  using namespace ferrule::conformance;
  int passed = 0;
  int failed = 0;
  for (const auto test :
       {callers_threads_are_used_and_change_no_bit, a_replay_enters_the_pool_once_and_changes_no_bit,
        a_product_leaves_the_threads_amx_tiles_configured_as_they_were, divisors_are_exact_up_to_their_limit,
        dims_hold_any_rank, bad_views_and_back_ends_are_refused, every_back_end_runs_or_says_why_not,
        the_xpu_queue_is_that_of_the_tensors_device, a_gguf_tensor_goes_straight_into_an_op,
        an_op_lists_what_it_reads_and_writes, a_replay_stops_at_each_foreign_op, optimize_removes_hoists_and_fuses,
        a_norm_does_not_move_past_a_write_of_its_weight}) {
    try {
      test();
      ++passed;
    } catch (const std::exception& failure) {
      std::printf("FAIL  test %d: %s\n", passed + ++failed, failure.what());
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 ? 0 : 1;
}
