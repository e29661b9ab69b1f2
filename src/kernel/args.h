// What each kernel receives: plain structs, already checked. An input may still be empty.
#pragma once

#include <cstddef>

#include "kernel/deltanet_args.h"
#include "kernel/fused_matmul_args.h"
#include "kernel/mla_args.h"
#include "kernel/norm_rope_args.h"
#include "kernel/paged_attention_args.h"
#include "kernel/sample_args.h"
#include "kernel/sparse_args.h"

namespace ferrule {

/// Copies between a dense buffer and a tensor of any strides.
struct CopyArgs {
  /// Axes of size 1 are dropped, so more would mean more elements than any device holds.
  static constexpr int kMaxRank = 44;

  uint8_t* dense;
  uint8_t* strided;
  bool to_dense;
  int element_bytes;
  int rank;
  int64_t count;
  int64_t sizes[kMaxRank];    // Innermost axis first.
  int64_t pitches[kMaxRank];  // In bytes.

  FERRULE_INLINE uint8_t* strided_element(int64_t index) const {
    uint8_t* address = strided;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t outer = divide(index, sizes[axis]);
      address += (index - outer * sizes[axis]) * pitches[axis];
      index = outer;
    }
    return address;
  }
};

/// out[i] = the values of weight row ids[i].
struct DequantizeArgs {
  Rows out;
  WeightRows weight;
  Indices ids;
};

struct QuantizeArgs {
  Rows out;
  Rows values;
  QuantType type;
  const float* importance;  // One for each column, or null.
};

/// Copies a weight into another layout, or the same.
struct RepackArgs {
  Rows out;
  WeightLayout layout;
  WeightRows weight;
};

/// Fills rows of bytes with those of a word, over and over.
struct FillArgs {
  Rows out;
  uint32_t word;
};

struct ReadProbeArgs {
  uint32_t* checksum;
  const uint8_t* data;
  int64_t bytes;
};

/// A struct's position in this list is its number in `Backend::choose`.
using AllArgs = TypeList<CopyArgs, NormArgs, GateArgs, Fp8Args, NormFp8Args, DequantizeArgs, QuantizeArgs, MatmulArgs,
                         RepackArgs, FillArgs, ReadProbeArgs, RopeArgs, AttentionArgs, TopExpertsArgs, CombineArgs,
                         ExpertScoresArgs, WriteCacheArgs, GatherCacheArgs, PlanArgs, MlaDecodeArgs, MlaPrefillArgs,
                         MergeArgs, ConvArgs, DeltaRuleArgs, LayerNormArgs, CosSinArgs, FusedMatmulArgs, SampleArgs,
                         AppendTokensArgs, NormRopeArgs, PagedAttentionArgs, SlotTableArgs, IndexerArgs>;

}  // namespace ferrule
