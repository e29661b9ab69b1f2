// What the conformance suite cannot see of the Ascend back end: streams, contexts, launches and failures.
#include <thread>

#include "conformance/cases/norms.h"
#include "ferrule/elementwise.h"
#include "tests/cpp/ascend/mock/controls.h"

namespace ferrule::conformance {
namespace {

using enum DType;
using mock_cann::controls;
using mock_cann::counts;

constexpr size_t kAmpleWorkspace = 1 << 20;

Tensor random_tensor(Fixture& fixture, DType dtype, const Dims& shape, Layout layout = Layout::kDense) {
  return fixture.input(dtype, shape, fixture.normal(count_of(shape), dtype), layout);
}

/// Calls that between them use every aclnn op. Each writes `out`.
struct Calls {
  explicit Calls(Fixture& fixture)
      : x(random_tensor(fixture, kBFloat16, {5, 100})),
        other(random_tensor(fixture, kBFloat16, {5, 100}, Layout::kTransposed)),
        weight(random_tensor(fixture, kFloat16, {100})),
        out(fixture.output(kBFloat16, {5, 100})),
        total(fixture.output(kBFloat16, {5, 100})) {}

  std::vector<Fixture::Op> all() const {
    const GatedNormOptions groups{.activation = Activation::kSigmoid, .group_size = 20};
    return {[this](const Context& in) { return rms_norm(in, out, x, weight, {.weight_offset = 1}); },
            [this](const Context& in) { return add_rms_norm(in, out, total, x, other, {}); },
            [this, groups](const Context& in) { return gated_rms_norm(in, out, x, other, weight, groups); },
            [this](const Context& in) { return gated_rms_norm(in, out, x, other, weight, {.route = Route::kSplit}); },
            [this](const Context& in) { return layer_norm(in, out, x, weight, weight); }};
  }

  Tensor x;
  Tensor other;
  Tensor weight;
  Tensor out;
  Tensor total;
};

Context with_workspace(Fixture& fixture, const Memory& workspace) {
  Context context = fixture.context();
  context.workspace = {workspace.address(), workspace.size()};
  return context;
}

int launches_of(Fixture& fixture, const Fixture::Op& op) {
  const int before = counts().launches;
  fixture.run(op);
  return counts().launches - before;
}

const Case kStream("work goes to the caller's stream, and nothing waits for it", [](Fixture& fixture) {
  aclrtStream stream = nullptr;
  expect(aclrtCreateStream(&stream) == ACL_SUCCESS, "no stream");
  for (size_t call = 0; call < Calls(fixture).all().size(); ++call) {
    const Calls calls(fixture);
    const Fixture::Op op = calls.all()[call];
    fixture.run([&](Context context) {
      context.stream = stream;
      return op(context);
    });
    expect(calls.out.untouched(), "call ", call, " waited, or used the default stream");
    expect(aclrtSynchronizeStream(stream) == ACL_SUCCESS, "the stream failed");
    const auto bits = calls.out.bits();
    fixture.run(op);
    expect(bits == calls.out.bits(), "call ", call, " gave other bits on the stream");
  }
});

const Case kLaunches("dense calls take few aclnn ops, and a trace names them", [](Fixture& fixture) {
  const Tensor x = random_tensor(fixture, kBFloat16, {4, 64});
  const Tensor y = random_tensor(fixture, kBFloat16, {4, 64});
  const Tensor out = fixture.output(kBFloat16, {4, 64});
  const Tensor weight = random_tensor(fixture, kBFloat16, {64});
  const auto takes = [&](int launches, std::string_view trace, const Fixture::Op& op) {
    const int got = launches_of(fixture, op);
    expect(got == launches && fixture.kernel() == trace, trace, " ran as ", fixture.kernel(), " in ", got, " launches");
  };
  takes(1, "norm (aclnn)", [&](const Context& in) { return rms_norm(in, out, x, weight); });
  takes(2, "norm (aclnn)", [&](const Context& in) { return add_rms_norm_(in, x, y, weight); });
  takes(7, "gated_norm (aclnn)", [&](const Context& in) { return gated_rms_norm(in, out, x, y, weight); });
  takes(3, "split: activation + norm + multiply (aclnn)",
        [&](const Context& in) { return gated_rms_norm(in, out, x, y, weight, {.route = Route::kSplit}); });
  const Tensor empty = fixture.output(kBFloat16, {0, 64});
  takes(0, "empty", [&](const Context& in) { return rms_norm(in, empty, empty, weight); });
});

const Case kAliases("each output of add_rms_norm may be either input, and the inputs the same", [](Fixture& fixture) {
  for (const Layout layout : kLayouts) {
    // A tensor's number for each of out, total, x and residual.
    for (const auto [out, total, x, residual] : {std::array{1, 0, 0, 1}, {0, 2, 0, 1}, {2, 1, 0, 1}, {2, 0, 0, 0}}) {
      fixture.trying(name_of(layout), " ", Dims{out, total, x, residual});
      const auto make = [&] { return random_tensor(fixture, kFloat16, {3, 2, 40}, layout); };
      const Tensor tensors[] = {make(), make(), make()};
      Values sum = tensors[x].values();
      const Values addend = tensors[residual].values();
      for (size_t i = 0; i < sum.size(); ++i) sum[i] = rounded(sum[i] + addend[i], kFloat16);
      fixture.run([&](const Context& context) {
        return add_rms_norm(context, tensors[out], tensors[total], tensors[x], tensors[residual], {});
      });
      expect_equal(tensors[total].values(), sum);
      expect_norm(tensors[out], normalised(sum, 40, 1e-6F));
    }
  }
});

const Case kRank("a tensor may have more strided axes than aclnn takes", [](Fixture& fixture) {
  const Dims shape{2, 3, 2, 2, 2, 2, 2, 2, 2, 5};
  const Tensor x = random_tensor(fixture, kBFloat16, shape, Layout::kTransposed);
  expect_norm(norm_of(fixture, x, {}, {}, Layout::kSliced), normalised(x.values(), 5, 1e-6F));
});

const Case kAllocator("an allocator can give all the workspace", [](Fixture& fixture) {
  struct Pieces final : Allocator {
    void* allocate(size_t bytes) override { return given.emplace_back(Device{DeviceType::kNpu}, bytes).address(); }
    std::vector<Memory> given;
  } pieces;
  const Calls calls(fixture);
  for (const Fixture::Op& op : calls.all()) {
    expect_ok(op({.allocator = &pieces}));
    const auto bits = calls.out.bits();
    fixture.run(op);
    expect(bits == calls.out.bits(), "the bits differ");
  }
});

const Case kReplay("a replay reads the tensors anew, on the stream that it is given", [](Fixture& fixture) {
  aclrtStream stream = nullptr;
  expect(aclrtCreateStream(&stream) == ACL_SUCCESS, "no stream");
  const Calls calls(fixture);
  for (const Fixture::Op& op : calls.all()) {
    Recording recording;
    const int launches = launches_of(fixture, [&](Context context) {
      context.recording = &recording;
      return op(context);
    });
    expect(launches == 0, "recording launched ", launches, " ops");
    for (int step = 0; step < 3; ++step) {
      calls.x.set(fixture.normal(500, kBFloat16));
      const auto before = calls.out.bits();
      expect_ok(recording.replay({.stream = stream}));
      expect(before == calls.out.bits(), "the replay used the default stream");
      expect(aclrtSynchronizeStream(stream) == ACL_SUCCESS, "the stream failed");
      const auto replayed = calls.out.bits();
      fixture.run(op);
      expect(replayed == calls.out.bits(), "the replay differs from the call");
    }
  }
});

const Case kGrowth("an op that asks for more workspace in a replay is refused", [](Fixture& fixture) {
  const Calls calls(fixture);
  const Memory workspace(fixture.device(), kAmpleWorkspace);
  Recording recording;
  Context context = with_workspace(fixture, workspace);
  context.recording = &recording;
  expect_ok(rms_norm(context, calls.out, calls.x, {}));
  controls().extra_workspace = 4096;
  expect_error(recording.replay({}), StatusCode::kFailed, "aclnn now needs more than the");
});

const Case kInvariance("batch invariance holds even if aclnn's sums depend on the batch", [](Fixture& fixture) {
  controls().sums_depend_on_batch = true;
  const Values x = fixture.normal(700, kFloat32);
  const Tensor all = fixture.input(kFloat32, {7, 100}, x);
  const Tensor last = fixture.input(kFloat32, {100}, {x.end() - 100, x.end()});
  for (const bool is_layer_norm : {false, true}) {
    const auto last_row = [&](const TensorView& in, bool is_invariant) {
      const Tensor out = fixture.output(kFloat32, in.shape());
      fixture.run([&](Context context) {
        context.batch_invariant = is_invariant;
        return is_layer_norm ? layer_norm(context, out, in, {}) : gated_rms_norm(context, out, in, in, {});
      });
      const auto bits = out.bits();
      return std::vector(bits.end() - 100, bits.end());
    };
    expect(last_row(all, false) != last_row(last, false), "the mock's sums do not depend on the batch");
    expect(last_row(all, true) == last_row(last, true), "the bits differ");
  }
});

const Case kFaults("a fault in any call of CANN is reported, and leaks nothing", [](Fixture& fixture) {
  const Memory workspace(fixture.device(), kAmpleWorkspace);
  const Context context = with_workspace(fixture, workspace);
  const Calls calls(fixture);
  for (const Fixture::Op& op : calls.all()) {
    int refused = 0;
    int failed = 0;
    for (int fault = 0;; ++fault) {
      fixture.trying("fault ", fault);
      const int launches = counts().launches;
      controls().calls_before_fault = fault;
      const Status status = op(context);
      expect(counts().handles == 0, counts().handles, " handles are alive");
      if (controls().calls_before_fault >= 0) break;  // The call ended before the fault.
      const bool is_refused = status.code() == StatusCode::kNoKernel;
      const bool is_in_op = status.message().find("aclnn") != std::string::npos;
      expect_error(status, is_refused ? StatusCode::kNoKernel : StatusCode::kFailed,
                   is_in_op ? "failed with error 561000: an injected fault" : "aclCreate");
      expect(!is_refused || counts().launches == launches, "a refused call launched an op");
      ++(is_refused ? refused : failed);
    }
    expect(refused > 0 && failed > refused, "faults refused ", refused, " calls and failed ", failed);
  }
  controls() = {};
});

const Case kContexts("a call on another device gives the thread its context back", [](Fixture& fixture) {
  aclrtContext own = nullptr;
  aclrtStream stream = nullptr;
  expect(aclrtCreateContext(&own, 1) == ACL_SUCCESS && aclrtCreateStream(&stream) == ACL_SUCCESS, "no context");
  const Tensor x = random_tensor(fixture, kFloat32, {2, 8});
  expect_norm(norm_of(fixture, x, {}), normalised(x.values(), 8, 1e-6F));
  const Status status = fixture.attempt([&](Context context) {
    context.stream = stream;
    return rms_norm(context, x, x, {});
  });
  expect_error(status, StatusCode::kFailed, "error 107003: the stream is not in the current context");
  aclrtContext current = nullptr;
  expect(aclrtGetCurrentContext(&current) == ACL_SUCCESS && current == own, "the context changed");
});

const Case kThread("a thread needs no device of its own", [](Fixture& fixture) {
  const Tensor x = random_tensor(fixture, kFloat32, {2, 8});
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const Memory workspace(fixture.device(), kAmpleWorkspace);
  Status status;
  std::thread([&] { status = rms_norm(with_workspace(fixture, workspace), out, x, {}); }).join();
  expect_ok(status);
  expect_norm(out, normalised(x.values(), 8, 1e-6F));
});

const Case kRefusals("other ops, devices and memory are refused", [](Fixture& fixture) {
  const Tensor x = random_tensor(fixture, kFloat32, {2, 8});
  const Tensor out = fixture.output(kFloat32, {2, 8});
  const Memory workspace(fixture.device(), kAmpleWorkspace);
  const Context context = with_workspace(fixture, workspace);
  const int launches = counts().launches;
  expect_error(swiglu(context, out, x, x), StatusCode::kNoKernel,
               "swiglu: the ascend back end does not have this op, only rms_norm, add_rms_norm,");
  expect_error(activation(context, out, x, Activation::kGelu), StatusCode::kNoKernel, "does not have this op");

  float values[8] = {};
  const auto host = [&](Device device) { return TensorView::contiguous(values, kFloat32, {8}, device); };
  expect_error(rms_norm(context, host({}), host({}), {}), StatusCode::kInvalidArgument,
               "cannot reach tensors on the cpu");
  const TensorView absent = host({DeviceType::kNpu, 2});
  expect_error(rms_norm({}, absent, absent, {}), StatusCode::kNoKernel, "there is no device of that index");
  expect(counts().launches == launches && out.untouched(), "a refused call launched an op");
});

}  // namespace
}  // namespace ferrule::conformance
