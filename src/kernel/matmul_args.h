// The arguments of a GEMM or GEMV.
#pragma once

#include "ferrule/quant_type.h"
#include "kernel/rows.h"

namespace ferrule {

/// Weight rows, aligned as their format asks.
struct WeightRows {
  Rows bytes;
  int64_t width;  // In values.
  int64_t rows_per_matrix;
  QuantType type;
  WeightLayout layout;
};

/// With experts, each row of `out` is a pair of a token and an expert's matrix.
struct MatmulArgs {
  Rows out;
  Rows x;
  WeightRows weight;  // A matrix has one level.
  bool has_experts = false;
  Indices expert_ids = {};
  int64_t experts = 1;
  int64_t pairs_per_token = 1;
  bool may_round = true;  // The kernel may round x and the weight. False only for `linear`.

  FERRULE_HOST_INLINE WeightRows matrix(int64_t expert) const {
    WeightRows one = weight;
    one.bytes.data = weight.bytes.row(expert * weight.rows_per_matrix);
    one.bytes.count = weight.rows_per_matrix;
    one.bytes.levels = 1;
    return one;
  }
};

}  // namespace ferrule
