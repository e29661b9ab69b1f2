#include "tests/cpp/graph_test.h"

#include <array>

#include "conformance/expect.h"
#include "ferrule/elementwise.h"
#include "ferrule/norm.h"

namespace ferrule::conformance {
namespace {

struct Row {
  std::array<float, 4> values = {};

  TensorView view() const { return TensorView::contiguous(values.data(), DType::kFloat32, {4}); }
  MemoryRange memory() const { return MemoryRange::of(values.data(), sizeof(values)); }
};

void add(const Context& context, const Row& out, const Row& x, const Row& addend) {
  expect_ok(multiply_add(context, out.view(), x.view(), std::nullopt, addend.view()));
}

void expect_ops(const Recording& recording, std::string_view expected) {
  std::string names;
  for (size_t position = 0; position < recording.size(); ++position) {
    names += text(position == 0 ? "" : " ", recording[position].name);
  }
  expect(names == expected, "the ops are ", names);
}

}  // namespace

void an_op_lists_what_it_reads_and_writes() {
  Row x;
  Row out;
  Recording recording;
  expect_ok(rms_norm({.recording = &recording}, out.view(), x.view(), std::nullopt));
  const auto is_only = [](const std::vector<MemoryRange>& ranges, const Row& row) {
    return ranges.size() == 1 && ranges[0].begin == row.memory().begin && ranges[0].end == row.memory().end;
  };
  expect(is_only(recording[0].reads, x) && is_only(recording[0].writes, out), "the ranges are wrong");
}

void a_replay_stops_at_each_foreign_op() {
  Row x{{1, 2, 3, 4}};
  Recording recording;
  add({.recording = &recording}, x, x, x);
  recording.append_foreign({.name = "negate", .reads = {x.memory()}, .writes = {x.memory()}, .foreign_id = 7});
  add({.recording = &recording}, x, x, x);
  expect_error(recording.replay({}), StatusCode::kInvalidArgument, "foreign ops");

  size_t position = 0;
  expect_ok(recording.resume({}, position));
  expect(position == 1 && recording[position].foreign_id == 7 && x.values[0] == 2, "it did not stop");
  x.values[0] = -x.values[0];
  expect_ok(recording.resume({}, ++position));
  expect(position == 3 && x.values[0] == -4, "it did not resume");
  expect_error(recording.resume({}, ++position), StatusCode::kInvalidArgument, "at most 3");
}

void optimize_removes_hoists_and_fuses() {
  Row x{{1, 1, 1, 1}};
  Row bias{{1, 1, 1, 1}};
  Row doubled;
  Row dead;
  Row sum;
  Row out;
  Recording recording;
  const Context context{.recording = &recording};
  add(context, dead, x, x);
  add(context, doubled, bias, bias);
  add(context, sum, x, doubled);
  expect_ok(rms_norm(context, out.view(), sum.view(), std::nullopt, {.eps = 0}));
  const std::array inputs{x.memory()};
  const std::array temporaries{doubled.memory(), dead.memory(), sum.memory()};
  recording.optimize({}, {inputs, temporaries});
  expect_ops(recording, "multiply_add add_rms_norm");
  expect(recording.setup_size() == 1, "the set-up part has ", recording.setup_size(), " ops");

  expect_ok(recording.replay({}));
  bias.values.fill(100);
  x.values.fill(-6);
  expect_ok(recording.replay({}));
  expect(sum.values[0] == -4 && out.values[0] == -1 && dead.values[0] == 0, "the results are wrong");
}

void a_norm_does_not_move_past_a_write_of_its_weight() {
  Row x;
  Row weight;
  Row sum;
  Row out;
  Recording recording;
  const Context context{.recording = &recording};
  add(context, sum, x, x);
  add(context, weight, weight, x);
  expect_ok(rms_norm(context, out.view(), sum.view(), weight.view()));
  recording.optimize({}, {});
  expect_ops(recording, "multiply_add multiply_add rms_norm");
}

}  // namespace ferrule::conformance
