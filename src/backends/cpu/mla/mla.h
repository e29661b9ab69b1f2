// Multi-head latent attention (MLA), as flash attention with a query in each SIMD lane. Prefill fills the lanes with
// tokens. Decode fills them with heads, which all share one key.
#pragma once

#include "backends/cpu/attention/merge.h"
#include "backends/cpu/mla/query_block.h"
#include "kernel/define.h"

namespace ferrule::cpu {

/// Split-KV: a long sequence's keys are cut into parts, whose results are merged. The number of parts depends on the
/// lengths and not on the threads, so the bits do not depend on the threads either.
template <class Simd, class Block>
class MlaDecode {
 public:
  static Kernel kernel(const char* name, const MlaDecodeArgs& args) {
    return make_kernel<run>(name, MlaDecode(args).scratch_bytes());
  }

 private:
  explicit MlaDecode(const MlaDecodeArgs& args)
      : args_(args), rows_(Block::most_rows(args)), blocks_(ceil_div(args.sequence_rows(), rows_)) {}

  /// A pass has at most twice kPieces parts.
  size_t scratch_bytes() const {
    return size_t{2} * kPieces * args_.sequence_rows() * (args_.out.width + 1) * sizeof(float);
  }

  static void run(const MlaDecodeArgs& args, const Queue& queue) {
    check_indices(args.keys);
    int64_t total = 0;
    for (int64_t sequence = 0; sequence < args.keys.sequences; ++sequence) total += args.keys.length(sequence);
    for (int64_t first = 0; first < args.keys.sequences;) first = MlaDecode(args).run_parts(queue, first, total);
  }

  static constexpr int kPieces = 32;
  static constexpr int kLeastKeys = 256;

  struct Part {
    int64_t sequence;
    KeyRange keys;
  };

  int count_parts(const Queue& queue, int64_t sequence, int64_t total) const {
    const int64_t length = args_.keys.length(sequence);
    const int64_t most_keys = max_of<int64_t>(ceil_div(queue.is_batch_invariant ? length : total, kPieces), kLeastKeys);
    return static_cast<int>(ceil_div(length, most_keys));
  }

  /// One pass, over as many sequences as the scratch has room for. Returns the next one.
  int64_t run_parts(const Queue& queue, int64_t first_sequence, int64_t total) const {
    Part parts[2 * kPieces];
    int part_count = 0;
    int64_t end_sequence = first_sequence;
    int64_t keys = 0;
    for (; end_sequence < args_.keys.sequences; ++end_sequence) {
      const int64_t length = args_.keys.length(end_sequence);
      const int count = count_parts(queue, end_sequence, total);
      if (count > 1 && part_count + count > 2 * kPieces) break;
      keys += length;
      // Parts start at multiples of 16, so that AMX's runs of keys stay within pages.
      const auto start = [&](int i) { return static_cast<int>(i < count ? length * i / count / 16 * 16 : length); };
      for (int i = 0; count > 1 && i < count; ++i) parts[part_count++] = {end_sequence, {start(i), start(i + 1)}};
    }
    const int64_t part_rows = int64_t{part_count} * args_.sequence_rows();
    const Rows outs = Rows::dense(queue.scratch, DType::kFloat32, part_rows, args_.out.width);
    const Rows lses = Rows::dense(outs.row(part_rows), DType::kFloat32, part_rows, 1);

    const int64_t pieces = part_count + end_sequence - first_sequence;
    parallel_for(queue, pieces * blocks_, (keys / pieces + 8) * args_.q.width * 16, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t piece = index / blocks_;
        const auto first = static_cast<int>(index % blocks_) * rows_;
        const int64_t sequence = piece < part_count ? parts[piece].sequence : first_sequence + piece - part_count;
        QueryBlock block = args_.block(sequence, first, rows_);
        if (piece < part_count) {
          block.keys = parts[piece].keys;
          Block(args_, block).store(outs, lses, piece * args_.sequence_rows() + first);
        } else if (count_parts(queue, sequence, total) <= 1) {
          Block(args_, block).store(args_.out, args_.lse, block.first_row);
        }
      }
    });
    for (int first = 0, count = 0; first < part_count; first += count) {
      count = count_parts(queue, parts[first].sequence, total);
      merge_parts(queue, parts[first].sequence, outs, lses, first, count);
    }
    return end_sequence;
  }

  void merge_parts(const Queue& queue, int64_t sequence, const Rows& outs, const Rows& lses, int first,
                   int count) const {
    const int64_t rows = args_.sequence_rows();
    parallel_for(queue, rows, count * outs.row_bytes(), [&](int64_t begin, int64_t end) {
      on_float_type(args_.out.dtype, [&]<class T>(T) {
        for (int64_t row = begin; row < end; ++row) {
          *args_.lse.row<float>(sequence * rows + row) = merge_row<Simd, T, float>(
              args_.out.row<T>(sequence * rows + row), outs.width, count,
              [&](int part) { return outs.row<float>((first + part) * rows + row); },
              [&](int part) { return *lses.row<float>((first + part) * rows + row); });
        }
      });
    });
  }

  const MlaDecodeArgs& args_;
  int rows_;
  int blocks_;
};

template <class Simd>
void mla_prefill(const MlaPrefillArgs& args, const Queue& queue) {
  using Block = BlockAttention<Simd, MlaPrefillArgs>;
  check_indices(args);
  const int rows = Block::most_rows(args);
  const int64_t blocks = args.queries.block_count(rows);
  const int64_t cost =
      (args.keys.tokens / (args.keys.count + 1) + 8) * args.q.width * min_of(rows, args.queries.tokens);
  parallel_for(queue, args.heads * blocks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      // The last query blocks see the most keys. They go first, so that the short ones even out the threads.
      const int64_t number = blocks - 1 - index % blocks;
      const int64_t sequence = sequence_of_block(args.queries, number, rows);
      const auto first = static_cast<int>(number - args.queries.first_block(sequence, rows)) * rows;
      const QueryBlock block = args.block(sequence, static_cast<int>(index / blocks), first, rows);
      if (block.rows > 0) Block(args, block).store(args.out, args.lse, block.first_row);
    }
  });
}

}  // namespace ferrule::cpu
