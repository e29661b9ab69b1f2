#include "backends/sycl/xmx_check.h"

#include <algorithm>
#include <cstdlib>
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

// More than one sub-group's tile in each dimension, and no dimension a multiple of it. Every tensor makes a `Surface`.
constexpr int kTokens = 76;
constexpr int kRows = 88;
constexpr int kWidth = 152;

bool has_sub_groups(const sycl::device& device, size_t width) {
  const auto widths = device.get_info<sycl::info::device::sub_group_sizes>();
  return std::ranges::find(widths, width) != widths.end();
}

int xmx_columns(const sycl::device& device) {
  namespace experimental = sycl::ext::oneapi::experimental;
  using experimental::matrix::matrix_type;
  // The CPU device runs joint_matrix on AMX, which is of use only to test these kernels.
  if (!device.is_gpu() && std::getenv("FERRULE_SYCL_AMX") == nullptr) return 0;
  if (!device.has(sycl::aspect::ext_intel_matrix)) return 0;
  for (const auto& shape : device.get_info<experimental::info::device::matrix_combinations>()) {
    const bool fits = shape.atype == matrix_type::bf16 && shape.btype == matrix_type::bf16 &&
                      shape.ctype == matrix_type::fp32 && (shape.ksize == 16 || shape.max_ksize >= 16) &&
                      (shape.msize == 8 || shape.max_msize >= 8);
    if (fits && (shape.nsize == 16 || shape.max_nsize >= 16)) return 16;
    if (fits && shape.nsize == 8) return 8;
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
template <class Launch>
std::vector<float> gemm_results(const Launch& gemm, sycl::queue& queue) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): both products must get the same operands.
  std::vector<BFloat16> values(size_t{kTokens + kRows} * kWidth);
  for (BFloat16& value : values) value = to_bfloat16(static_cast<float>(random() % 31) - 15);
  const auto operands = upload(values, queue);

  std::vector<float> results;
  const auto multiply = [&]<class T>(T unwritten) {
    std::vector<T> own(size_t{kTokens} * kRows, unwritten);
    const auto out = upload(own, queue);
    gemm(simt::TiledGemmArgs{{operands.get(), kTokens},
                             {operands.get() + kTokens * kWidth, kRows},
                             kWidth,
                             Rows::dense(out.get(), kDTypeOf<T>, kTokens, kRows),
                             0,
                             0},
         Queue{.stream = &queue});
    queue.copy(out.get(), own.data(), own.size()).wait_and_throw();
    for (const T value : own) results.push_back(to_float(value));
  };
  multiply(quiet_nan());
  multiply(to_bfloat16(quiet_nan()));
  return results;
}

// One causal sequence with one head. Its sums are not exact, but a misplaced operand changes them by far more.
template <class Launch>
std::vector<float> flash_results(const Launch& flash, sycl::queue& queue) {
  constexpr int kDepth = 96;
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
  flash(simt::FlashWork<MlaPrefillArgs>{args, simt::FlashLayout::of(args, facts(own).limits).rows}, own);
  queue.copy(tensors.get(), values.data(), kTokens * kDepth).wait_and_throw();
  std::vector<float> results(size_t{kTokens} * kDepth);
  std::transform(values.begin(), values.begin() + kTokens * kDepth, results.begin(),
                 [](BFloat16 value) { return to_float(value); });
  return results;
}

template <class Agrees>
std::string refusal(const Agrees& agrees) {
  bool does = false;
  const ErrorText error = catch_error([&] { does = agrees(); });
  if (error != nullptr) return text("it did not run: ", std::string_view(error).substr(0, 200));
  return does ? "" : "its results were wrong";
}

template <class Launch>
std::string compare_gemm(const Launch& candidate, sycl::queue& queue) {
  const Gemm trusted = has_sub_groups(queue.get_device(), 16) ? sub_group_gemm<16> : sub_group_gemm<32>;
  return refusal([&] { return gemm_results(candidate, queue) == gemm_results(trusted, queue); });
}

template <class Launch>
std::string compare_flash(const Launch& candidate, sycl::queue& queue) {
  const Flash<MlaPrefillArgs> trusted = has_sub_groups(queue.get_device(), 16)
                                            ? sub_group_flash<16, BFloat16, MlaPrefillArgs>
                                            : sub_group_flash<32, BFloat16, MlaPrefillArgs>;
  return refusal([&] {
    return std::ranges::equal(flash_results(candidate, queue), flash_results(trusted, queue),
                              [](float a, float b) { return magnitude(a - b) <= 0x1p-5F; });
  });
}

template <class Args>
void run_chosen(Choose choose_kernel, const Args& args, const Queue& queue) {
  const Kernel kernel = choose_kernel(kArgsKind<Args>, &args, queue);
  if (kernel.run == nullptr || kernel.scratch_bytes > 0) throw std::runtime_error("no kernel takes it as it is");
  if (const ErrorText error = kernel.run(&args, queue)) throw std::runtime_error(error);
}

MatmulArgs as_matmul(const simt::TiledGemmArgs& args) {
  const auto rows = [&](const simt::Operand& operand) {
    return Rows::dense(const_cast<BFloat16*>(operand.values), DType::kBFloat16, operand.rows, args.width);
  };
  return {args.out,
          rows(args.x),
          {rows(args.weight).as_bytes(), args.width, args.weight.rows, QuantType::kBF16, WeightLayout::kGguf}};
}

XmxVerdict check_xmx(sycl::queue& queue) {
  int columns = 0;
  // The query throws for a GPU that is newer than the runtime.
  if (catch_error([&] { columns = xmx_columns(queue.get_device()); }) != nullptr || columns == 0)
    return {0, false, "no XMX"};
  std::string failure = compare_gemm(columns == 16 ? xmx_gemm<16> : xmx_gemm<8>, queue);
  if (failure.empty())
    failure = compare_flash(columns == 16 ? xmx_flash<16, MlaPrefillArgs> : xmx_flash<8, MlaPrefillArgs>, queue);
  if (!failure.empty()) return {0, false, text("XMX is off after its self-check: ", failure)};
  // The GPUs whose tiles have 16 columns are those with 2D block loads. An old driver refuses to compile them.
  if (columns != 16 || !queue.get_device().is_gpu()) return {columns, false, "XMX passed its self-check"};
  failure = compare_with_sub_groups(choose_xmx2d, queue);
  if (failure.empty()) return {columns, true, "XMX passed its self-check, with 2D block loads"};
  return {columns, false, text("XMX passed its self-check, but not with 2D block loads: ", failure)};
}

}  // namespace

std::string compare_with_sub_groups(Gemm candidate, sycl::queue& queue) { return compare_gemm(candidate, queue); }

std::string compare_with_sub_groups(Flash<MlaPrefillArgs> candidate, sycl::queue& queue) {
  return compare_flash(candidate, queue);
}

std::string compare_with_sub_groups(Choose candidate, sycl::queue& queue) {
  const auto gemm = [&](const auto& args, const Queue& own) { run_chosen(candidate, as_matmul(args), own); };
  const auto flash = [&](const auto& work, const Queue& own) { run_chosen(candidate, work.args, own); };
  const std::string failure = compare_gemm(gemm, queue);
  return failure.empty() ? compare_flash(flash, queue) : failure;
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
