#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ferrule/tensor.h"
#include "graph/op.h"
#include "runtime/registry.h"
#include "runtime/step.h"

namespace ferrule {

/// What a kernel needs of a tensor beyond adjacent elements in a row.
struct RowNeeds {
  int alignment = 1;
  bool contiguous = false;
  bool copied = false;  // Since an output overwrites it in another order.
};

/// One call of an op, after its checks. Tensors that kernels cannot address go through the workspace.
/// Nothing runs before `run`, which reports the first failure of any earlier method.
class Call {
 public:
  Call(const Context& context, const char* op, Device device);

  Rows input(const TensorView& tensor, RowNeeds needs = {});
  Rows optional_input(const std::optional<TensorView>& tensor) { return tensor ? input(*tensor) : Rows{}; }
  Rows output(const TensorView& tensor, RowNeeds needs = {});
  /// An output of which the kernel writes only a part.
  Rows updated(const TensorView& tensor);
  /// The address of the tensor's elements in row-major order.
  const void* contiguous_input(const TensorView& tensor);
  Indices indices(const TensorView& tensor) { return {contiguous_input(tensor), tensor.dtype()}; }
  /// The weight in GGUF order, unless the back end reads the layout that it has.
  WeightRows in_readable_layout(const WeightRows& weight);

  /// The methods above tell a recording what the op reads and writes. An op that hands a kernel the address of a tensor
  /// in any other way must call these.
  void reads(const TensorView& tensor);
  void writes(const TensorView& tensor);

  /// Keeps the op's arguments for the passes, if it is being recorded.
  template <class Arguments, class... Members>
  void describe(const Members&... members) {
    if (recorded_) recorded_->arguments = Arguments{members...};
  }

  /// Dense rows in the workspace.
  Rows temporary(DType dtype, int64_t count, int64_t width);

  /// A trace shows it before the kernels' names.
  void set_route(const char* name) { route_ = name; }

  /// Adds a kernel to run before the one given to `run`. Its inputs must have been asked for already.
  template <class Args>
  void run_first(const Args& args) {
    before_.push_back(keep(target_, args));
  }

  template <class Args>
  Status run(const Args& args) {
    static_assert(kArgsKind<Args> >= 0, "list the struct in AllArgs");
    return run(kArgsKind<Args>, &args, sizeof(Args));
  }

  /// Ends a call whose result has no elements.
  Status run_nothing();

 private:
  Status run(int args_kind, const void* args, size_t args_bytes);
  Rows rows_of(const TensorView& tensor, RowNeeds needs, bool is_input);
  uint8_t* stage(const TensorView& tensor, bool is_input);
  /// Chooses a kernel and takes its scratch. The step has no arguments yet.
  Step prepare(const Target& target, int args_kind, const void* args);
  template <class Args>
  Step keep(const Target& target, const Args& args) {
    Step step = prepare(target, kArgsKind<Args>, &args);
    step.keep_args(&args, sizeof(Args));
    return step;
  }
  uint8_t* take_workspace(size_t bytes);
  void record(Step main);
  Status execute(const Step& main, const void* args) const;
  std::string kernel_names(const Step& main) const;
  Status error(const Status& cause) const;

  const Context& context_;
  const char* op_;
  const char* route_ = nullptr;
  Target target_;
  Status status_;
  size_t workspace_taken_ = 0;
  bool workspace_is_short_ = false;
  std::vector<Step> before_;
  std::vector<Step> after_;
  std::unique_ptr<graph::Op> recorded_;  // Null unless the context has a recording.
};

}  // namespace ferrule
