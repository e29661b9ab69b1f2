// The mock's libnnopbase: the handles, and the rules of an op's two phases.
#include <algorithm>
#include <map>
#include <variant>

#include "runtime/layout.h"
#include "tests/cpp/ascend/mock/op.h"

namespace ferrule::mock_cann {
namespace {

constexpr int kMaxRank = 8;
constexpr uintptr_t kStorageAlignment = 32;
constexpr uint64_t kOwnWorkspace = 1000;

struct Executor {
  std::string op;
  Plan plan;
  Work work;
  uint64_t workspace_bytes;
  bool is_repeatable = false;
};

// A handle is a number that is never used again, so a stale one cannot pass for a new one.
std::map<const void*, std::variant<TensorView, float, Dims, Executor>> objects;
uintptr_t last_handle = 0;

template <class Handle, class Object>
Handle* add(Object object) {
  count_down_to_fault();
  auto* handle = reinterpret_cast<Handle*>(++last_handle);
  objects.emplace(handle, std::move(object));
  ++counts().handles;
  return handle;
}

template <class Object>
Object& find(const void* handle) {
  require(handle != nullptr, kNullArgument, "a required argument is null");
  const auto found = objects.find(handle);
  require(found != objects.end() && std::holds_alternative<Object>(found->second), kInvalidArgument,
          "a handle is no longer alive");
  return std::get<Object>(found->second);
}

template <class Object>
Object remove(const void* handle) {
  Object object = std::move(find<Object>(handle));
  objects.erase(handle);
  --counts().handles;
  return object;
}

template <class Handle, class Make>
Handle* create(const Make& make) {
  Handle* handle = nullptr;
  answer([&] { handle = add<Handle>(make()); });
  return handle;
}

DType dtype_of(aclDataType dtype) {
  // By CANN's numbers, and not by the back end's names for them.
  const std::map<int, DType> known{{0, DType::kFloat32}, {1, DType::kFloat16}, {27, DType::kBFloat16}};
  require(known.contains(dtype), kInvalidArgument, "the dtype is not a float");
  return known.at(dtype);
}

std::byte* contents_of(const TensorView& tensor) {
  const MemoryRange range = memory_of(tensor);
  return mock_cann::contents_of(range.begin, range.end - range.begin);
}

}  // namespace

TensorView Plan::take(const char* name, const aclTensor* tensor, Use use) {
  const TensorView& view = find<TensorView>(tensor);
  require(view.rank() >= 1 && view.rank() <= kMaxRank, kInvalidArgument, name, " must have 1 to 8 dimensions");
  // Stricter than CANN, where it depends on the op and the release.
  require(view.element_count() > 0, kInvalidArgument, name, " must not be empty");
  operands_.push_back({name, view, use});
  handles_.push_back(tensor);
  return view;
}

TensorView Plan::input(const char* name, const aclTensor* tensor) { return take(name, tensor, Use::kRead); }
TensorView Plan::output(const char* name, const aclTensor* tensor) { return take(name, tensor, Use::kWritten); }
TensorView Plan::updated(const char* name, const aclTensor* tensor) { return take(name, tensor, Use::kUpdated); }

std::optional<TensorView> Plan::optional_input(const char* name, const aclTensor* tensor) {
  return tensor != nullptr ? std::optional(input(name, tensor)) : std::nullopt;
}

float Plan::scalar(const aclScalar* scalar) { return find<float>(handles_.emplace_back(scalar)); }
Dims Plan::array(const aclIntArray* array) { return find<Dims>(handles_.emplace_back(array)); }

// CANN makes dense copies of strided tensors there.
uint64_t Plan::workspace_bytes() const {
  uint64_t bytes = kOwnWorkspace + controls().extra_workspace;
  for (const Operand& operand : operands_) {
    if (!is_contiguous(operand.view)) bytes += operand.view.element_count() * size_of(operand.view.dtype());
  }
  return bytes;
}

void Plan::check_arguments(const TensorView& workspace) const {
  for (const void* handle : handles_) {
    require(objects.contains(handle), kInvalidArgument, "an argument was destroyed before the launch");
  }
  for (const Operand& one : operands_) {
    contents_of(one.view);
    const MemoryRange range = memory_of(one.view);
    require(!range.overlaps(memory_of(workspace)), kInvalidArgument, one.name, " overlaps the workspace");
    for (const Operand& other : operands_) {
      if (one.use == Use::kRead || &one == &other) continue;
      const bool is_same = one.view.data() == other.view.data() && one.view.shape() == other.view.shape() &&
                           one.view.strides() == other.view.strides() && one.view.dtype() == other.view.dtype();
      require((one.use == Use::kUpdated && is_same) || !range.overlaps(memory_of(other.view)), kInvalidArgument,
              one.name, " overlaps ", other.name);
    }
  }
}

aclnnStatus plan_op(const char* op, uint64_t* bytes, aclOpExecutor** executor,
                    const std::function<Work(Plan&)>& check) {
  return answer([&] {
    require_device();
    require(bytes != nullptr && executor != nullptr, kNullArgument, "a result's address is null");
    Plan plan;
    Work work = check(plan);
    *bytes = plan.workspace_bytes();
    *executor = add<aclOpExecutor>(Executor{op, std::move(plan), std::move(work), *bytes});
  });
}

// As in CANN, the executor is freed even if the launch fails.
aclnnStatus launch_op(const char* op, void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream stream) {
  return answer([&] {
    const Executor planned =
        find<Executor>(executor).is_repeatable ? find<Executor>(executor) : remove<Executor>(executor);
    count_down_to_fault();
    require(planned.op == op, kInvalidArgument, "the executor is that of ", planned.op);
    require(bytes >= planned.workspace_bytes, kInvalidArgument, "the workspace is too small");
    require(reinterpret_cast<uintptr_t>(workspace) % kStorageAlignment == 0, kInvalidArgument,
            "the workspace must be aligned to 32 bytes");
    const auto scratch = TensorView::contiguous(workspace, DType::kUInt8, {static_cast<int64_t>(bytes)});
    require_device();
    contents_of(scratch);
    planned.plan.check_arguments(scratch);
    enqueue(stream, [scratch, work = planned.work] {
      std::fill_n(contents_of(scratch), scratch.size(0), std::byte{0xff});
      work();
    });
    ++counts().launches;
  });
}

}  // namespace ferrule::mock_cann

using namespace ferrule;
using namespace ferrule::mock_cann;

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t* storage_shape, uint64_t storage_rank,
                           void* storage) {
  return create<aclTensor>([&] {
    const auto address = reinterpret_cast<uintptr_t>(storage);
    require(static_cast<int>(format) == 2, kInvalidArgument, "the format must be ND");
    require(address % kStorageAlignment == 0, kInvalidArgument, "the storage must be aligned to 32 bytes");
    const DType type = dtype_of(dtype);
    TensorView view(reinterpret_cast<void*>(address + offset * size_of(type)), type, Dims(std::span(shape, rank)),
                    Dims(std::span(strides, rank)));
    require(offset >= 0 && std::ranges::all_of(view.strides(), [](int64_t stride) { return stride >= 0; }),
            kInvalidArgument, "the offset and the strides must not be negative");
    const auto whole = TensorView::contiguous(storage, type, Dims(std::span(storage_shape, storage_rank)));
    require(memory_of(view).end <= memory_of(whole).end, kInvalidArgument, "the view leaves its storage");
    return view;
  });
}

aclScalar* aclCreateScalar(void* value, aclDataType dtype) {
  return create<aclScalar>([&] {
    require(dtype_of(dtype) == DType::kFloat32, kInvalidArgument, "the mock has only fp32 scalars");
    return *static_cast<float*>(value);
  });
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return create<aclIntArray>([&] { return Dims(std::span(values, count)); });
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  return answer([&] { remove<TensorView>(tensor); });
}

aclnnStatus aclDestroyScalar(const aclScalar* scalar) {
  return answer([&] { remove<float>(scalar); });
}

aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
  return answer([&] { remove<Dims>(array); });
}

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return answer([&] { find<Executor>(executor).is_repeatable = true; });
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return answer([&] {
    require(find<Executor>(executor).is_repeatable, kInnerError, "only a repeatable executor may be destroyed");
    remove<Executor>(executor);
  });
}
