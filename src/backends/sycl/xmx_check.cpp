#include "backends/sycl/xmx_check.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>
#include <unordered_map>

#include "backends/simt/mla/flash_tiles.h"
#include "backends/sycl/devices.h"
#include "base/text.h"
#include "kernel/define.h"

namespace ferrule::intel {
namespace {

// More than one tile in each dimension, and no dimension a multiple of the tile.
constexpr int kTokens = 75;
constexpr int kRows = 83;
constexpr int kWidth = 152;

bool has_sub_groups(const sycl::device& device, size_t width) {
  const auto widths = device.get_info<sycl::info::device::sub_group_sizes>();
  return std::ranges::find(widths, width) != widths.end();
}

int xmx_columns(const sycl::device& device) {
  namespace experimental = sycl::ext::oneapi::experimental;
  using experimental::matrix::matrix_type;
  if (!device.is_gpu() || !device.has(sycl::aspect::ext_intel_matrix)) return 0;
  for (const auto& shape : device.get_info<experimental::info::device::matrix_combinations>()) {
    const bool fits = shape.atype == matrix_type::bf16 && shape.btype == matrix_type::bf16 &&
                      shape.ctype == matrix_type::fp32 && shape.ksize == 16 &&
                      (shape.msize == 8 || shape.max_msize >= 8);
    if (fits && (shape.nsize == 8 || shape.nsize == 16)) return static_cast<int>(shape.nsize);
  }
  return 0;
}

template <class T>
std::shared_ptr<T> upload(const std::vector<T>& values, sycl::queue& queue) {
  const std::shared_ptr<T> memory(sycl::aligned_alloc_device<T>(kScratchAlignment, values.size(), queue),
                                  [&queue](T* address) { sycl::free(address, queue); });
  if (!memory) throw std::runtime_error("the device is out of memory");
  queue.copy(values.data(), memory.get(), values.size()).wait_and_throw();
  return memory;
}

// Small whole numbers, whose sums are exact in any order.
std::vector<float> results_of(Gemm gemm, sycl::queue& queue) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): both products must get the same operands.
  std::vector<BFloat16> values(size_t{kTokens + kRows} * kWidth);
  for (BFloat16& value : values) value = to_bfloat16(static_cast<float>(random() % 31) - 15);
  std::vector<float> results(size_t{kTokens} * kRows, quiet_nan());

  const auto operands = upload(values, queue);
  const auto out = upload(results, queue);
  gemm({{operands.get(), kTokens},
        {operands.get() + kTokens * kWidth, kRows},
        kWidth,
        Rows::dense(out.get(), DType::kFloat32, kTokens, kRows),
        0,
        0},
       {.stream = &queue});
  queue.copy(out.get(), results.data(), results.size()).wait_and_throw();
  return results;
}

// One causal sequence with one head. Its sums are not exact, but a misplaced operand changes them by far more.
std::vector<float> results_of(Flash<MlaPrefillArgs> flash, sycl::queue& queue) {
  constexpr int kDepth = 48;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): likewise.
  std::vector<BFloat16> values(size_t{4} * kTokens * kDepth);
  for (BFloat16& value : values) value = to_bfloat16(static_cast<float>(random() % 31) / 8 - 2);
  const auto tensors = upload(values, queue);
  const auto lse = upload(std::vector<float>(kTokens), queue);
  const auto starts = upload(std::vector<int64_t>{0, kTokens}, queue);
  const auto rows = [&](int index) {
    return Rows::dense(tensors.get() + index * kTokens * kDepth, DType::kBFloat16, kTokens, kDepth);
  };
  const FlashArgs common{rows(0), Rows::dense(lse.get(), DType::kFloat32, kTokens, 1), rows(1), 0.2F, 1};
  const TokenRuns runs{{starts.get()}, 1, kTokens};
  const MlaPrefillArgs args{common, rows(2), rows(3), runs, runs, true};
  const Queue own{.stream = &queue};
  flash({args, simt::FlashLayout::of(args, facts(own).limits).rows}, own);
  queue.copy(tensors.get(), values.data(), kTokens * kDepth).wait_and_throw();
  std::vector<float> results(size_t{kTokens} * kDepth);
  std::transform(values.begin(), values.begin() + kTokens * kDepth, results.begin(),
                 [](BFloat16 value) { return to_float(value); });
  return results;
}

template <class Function>
std::string compare(Function candidate, Function trusted, float tolerance, sycl::queue& queue) {
  bool agrees = false;
  const ErrorText error = catch_error([&] {
    agrees = std::ranges::equal(results_of(candidate, queue), results_of(trusted, queue),
                                [&](float a, float b) { return magnitude(a - b) <= tolerance; });
  });
  if (error != nullptr) return text("it did not run: ", std::string_view(error).substr(0, 200));
  return agrees ? "" : "its results were wrong";
}

XmxVerdict check_xmx(sycl::queue& queue) {
  int columns = 0;
  // The query throws for a GPU that is newer than the runtime.
  if (catch_error([&] { columns = xmx_columns(queue.get_device()); }) != nullptr || columns == 0) return {0, "no XMX"};
  std::string failure = compare_with_sub_groups(columns == 16 ? xmx_gemm<16> : xmx_gemm<8>, queue);
  if (failure.empty())
    failure =
        compare_with_sub_groups(columns == 16 ? xmx_flash<16, MlaPrefillArgs> : xmx_flash<8, MlaPrefillArgs>, queue);
  if (failure.empty()) return {columns, "XMX passed its self-check"};
  return {0, text("XMX is off after its self-check: ", failure)};
}

}  // namespace

std::string compare_with_sub_groups(Gemm candidate, sycl::queue& queue) {
  return compare(candidate, has_sub_groups(queue.get_device(), 16) ? sub_group_gemm<16> : sub_group_gemm<32>, 0, queue);
}

std::string compare_with_sub_groups(Flash<MlaPrefillArgs> candidate, sycl::queue& queue) {
  const Flash<MlaPrefillArgs> trusted = has_sub_groups(queue.get_device(), 16)
                                            ? sub_group_flash<16, BFloat16, MlaPrefillArgs>
                                            : sub_group_flash<32, BFloat16, MlaPrefillArgs>;
  return compare(candidate, trusted, 0x1p-5F, queue);
}

const XmxVerdict& xmx_verdict(const Queue& queue) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<sycl::device, XmxVerdict>;
  const sycl::queue& used = queue_of(queue);
  const sycl::device device = used.get_device();
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  // On a queue of its own: the check waits, and the caller's queue may be busy or recording.
  sycl::queue own(used.get_context(), device, sycl::property::queue::in_order{});
  return known.emplace(device, check_xmx(own)).first->second;
}

}  // namespace ferrule::intel
