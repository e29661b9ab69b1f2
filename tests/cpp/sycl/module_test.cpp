// What the conformance suite cannot reach: the caller's own queue, the self-check that guards XMX, and the
// rules of its emulation.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>

#include "backends/sycl/xmx_check.h"
#include "conformance/expect.h"
#include "ferrule/norm.h"
#include "tests/cpp/sycl/emulated_unit.h"

namespace ferrule::intel {
namespace {

using conformance::expect;

void skips_the_last_row(const simt::TiledGemmArgs& args, const Queue& queue) {
  simt::TiledGemmArgs shorter = args;
  --shorter.weight.rows;
  sub_group_gemm<16>(shorter, queue);
}

void shifts_an_operand(const simt::TiledGemmArgs& args, const Queue& queue) {
  simt::TiledGemmArgs shifted = args;
  shifted.x.values += 8;
  sub_group_gemm<16>(shifted, queue);
}

void swaps_keys_and_values(const simt::FlashWork<MlaPrefillArgs>& work, const Queue& queue) {
  simt::FlashWork<MlaPrefillArgs> swapped = work;
  std::swap(swapped.args.k, swapped.args.v);
  sub_group_flash<16, BFloat16>(swapped, queue);
}

void cannot_run(const simt::TiledGemmArgs& /*args*/, const Queue& /*queue*/) {
  throw std::runtime_error("no such unit");
}

void the_self_check_accepts_only_a_right_product(sycl::queue& queue) {
  const std::string refusal = compare_with_sub_groups(sub_group_gemm<32>, queue);
  expect(refusal.empty(), "a right product was refused: ", refusal);
  expect(compare_with_sub_groups(skips_the_last_row, queue) == "its results were wrong", "a gap passed");
  expect(compare_with_sub_groups(shifts_an_operand, queue) == "its results were wrong", "wrong values passed");
  expect(compare_with_sub_groups(cannot_run, queue) == "it did not run: no such unit", "a failure passed");
  expect(compare_with_sub_groups(sub_group_flash<32, BFloat16, MlaPrefillArgs>, queue).empty(),
         "right attention was refused");
  expect(compare_with_sub_groups(swaps_keys_and_values, queue) == "its results were wrong", "wrong attention passed");
  expect(xmx_verdict({.stream = &queue}).columns == 0, "XMX is on for a CPU");
}

Kernel chooses_nothing(int /*args_kind*/, const void* /*args*/, const Queue& /*queue*/) { return {}; }

template <class Args>
void spoil(const Args& args, const Queue& queue) {
  Args wrong = args;
  if constexpr (std::is_same_v<Args, MatmulArgs>) {
    wrong.x.width -= 8;
  } else {
    wrong.causal = false;
  }
  choose_emulated(kArgsKind<Args>, &wrong, queue).run(&wrong, queue);
}

template <class Args>
Kernel chooses_a_wrong(int args_kind, const void* args, const Queue& queue) {
  return args_kind == kArgsKind<Args> ? make_kernel<spoil<Args>>("wrong") : choose_emulated(args_kind, args, queue);
}

void the_self_check_accepts_only_right_block_loads(sycl::queue& queue) {
  const std::string refusal = compare_with_sub_groups(choose_emulated, queue);
  expect(refusal.empty(), "the emulated kernels were refused: ", refusal);
  for (const Choose wrong : {chooses_a_wrong<MatmulArgs>, chooses_a_wrong<MlaPrefillArgs>})
    expect(compare_with_sub_groups(wrong, queue) == "its results were wrong", "a wrong kernel passed");
  expect(compare_with_sub_groups(chooses_nothing, queue).starts_with("it did not run"), "no kernel passed");
  // The hardware's own kernels, on a device that cannot compile them, as with an old driver.
  expect(compare_with_sub_groups(choose_xmx2d, queue).starts_with("it did not run"), "a CPU ran 2D block loads");
}

struct LoadsABlock {
  using Xmx = EmulatedUnit<ShuffleProduct>;
  Surface surface;
  int column = 0;
  int lanes = kFragmentSide;
  int rows_a_lane = 0;

  FERRULE_INLINE void operator()(const Xmx& xmx) const {
    if (xmx.lane() < lanes) xmx.load<8, 1>(surface, xmx.lane() * rows_a_lane, column);
  }
};

void the_emulation_refuses_what_the_hardware_leaves_undefined(sycl::queue& queue) {
  auto* base = sycl::aligned_alloc_device<uint8_t>(64, 4096, queue);
  const Surface good{base, 64, 8, 80};
  const std::pair<LoadsABlock, std::string_view> loads[] = {{{good}, "nothing"},
                                                            {{{base + 32, 64, 8, 80}}, "the base"},
                                                            {{{base, 60, 8, 80}}, "the width is"},
                                                            {{{base, 66, 8, 80}}, "the width is"},
                                                            {{{base, 64, 0, 80}}, "the height"},
                                                            {{{base, 64, 8, 72}}, "the pitch"},
                                                            {{{base, 96, 8, 80}}, "the pitch"},
                                                            {{good, 1}, "the column"},
                                                            {{good, 0, 15}, "the lanes"},
                                                            {{good, 0, 16, 1}, "the lanes"}};
  for (const auto& load : loads) {
    const ErrorText error =
        catch_error([&] { LoadsABlock::Xmx::launch({.stream = &queue}, {1, kFragmentSide}, load.first); });
    const std::string_view broken = error == nullptr ? "nothing" : error;
    expect(broken.find(load.second) != std::string_view::npos, "expected ", load.second, ", got ", broken);
  }
  sycl::free(base, queue);
}

// The queue is held up until the call has returned, so a call that waited, or used another queue, would fail.
void a_call_joins_the_callers_queue_and_does_not_wait(sycl::queue& queue) {
  float* values = sycl::malloc_shared<float>(8, queue);
  std::fill_n(values, 8, 3.0F);
  const auto x = TensorView::contiguous(values, DType::kFloat32, {8}, {DeviceType::kXpu, 0});
  std::atomic<bool> returned = false;
  std::atomic<bool> timed_out = false;
  queue.submit([&](sycl::handler& handler) {
    handler.host_task([&] {
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
      while (!returned && !(timed_out = std::chrono::steady_clock::now() > deadline)) std::this_thread::yield();
      std::fill_n(values, 8, -2.0F);
    });
  });
  const Status status = rms_norm({.stream = &queue}, x, x, std::nullopt, {.eps = 0});
  returned = true;
  queue.wait_and_throw();
  conformance::expect_ok(status);
  expect(!timed_out && values[7] == -1, "the call waited, or ran out of order: got ", values[7]);

  sycl::queue unordered(queue.get_device());
  conformance::expect_error(rms_norm({.stream = &unordered}, x, x, std::nullopt), StatusCode::kNoKernel, "in-order");
  sycl::free(values, queue);
}

}  // namespace
}  // namespace ferrule::intel

int main() {
  try {
    sycl::queue queue(sycl::cpu_selector_v, sycl::property::queue::in_order{});
    ferrule::intel::the_self_check_accepts_only_a_right_product(queue);
    ferrule::intel::the_self_check_accepts_only_right_block_loads(queue);
    ferrule::intel::the_emulation_refuses_what_the_hardware_leaves_undefined(queue);
    ferrule::intel::a_call_joins_the_callers_queue_and_does_not_wait(queue);
    return 0;
  } catch (const std::exception& failure) {
    std::puts(failure.what());
    return 1;
  }
}
