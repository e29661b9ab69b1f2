// The formulas as plain loops in double precision, on one thread: the specification, never a default.
#pragma once

#include "kernel/backend.h"

namespace ferrule::reference {

inline double element(const Rows& rows, int64_t row, int64_t i) { return load_float(rows.row(row), rows.dtype, i); }

inline void set_element(const Rows& rows, int64_t row, int64_t i, double value) {
  store_float(rows.row(row), rows.dtype, i, static_cast<float>(value));
}

void run(const CopyArgs& args, const Queue& queue);
void run(const FillArgs& args, const Queue& queue);
void run(const ReadProbeArgs& args, const Queue& queue);
void run(const NormArgs& args, const Queue& queue);
void run(const LayerNormArgs& args, const Queue& queue);
void run(const GateArgs& args, const Queue& queue);
void run(const Fp8Args& args, const Queue& queue);
void run(const NormFp8Args& args, const Queue& queue);
void run(const DequantizeArgs& args, const Queue& queue);
void run(const QuantizeArgs& args, const Queue& queue);
void run(const MatmulArgs& args, const Queue& queue);
void run(const RepackArgs& args, const Queue& queue);
void run(const RopeArgs& args, const Queue& queue);
void run(const CosSinArgs& args, const Queue& queue);
void run(const AttentionArgs& args, const Queue& queue);
void run(const PagedAttentionArgs& args, const Queue& queue);
void run(const TopExpertsArgs& args, const Queue& queue);
void run(const ExpertScoresArgs& args, const Queue& queue);
void run(const CombineArgs& args, const Queue& queue);
void run(const WriteCacheArgs& args, const Queue& queue);
void run(const GatherCacheArgs& args, const Queue& queue);
void run(const PlanArgs& args, const Queue& queue);
void run(const MlaDecodeArgs& args, const Queue& queue);
void run(const SlotTableArgs& args, const Queue& queue);
void run(const IndexerArgs& args, const Queue& queue);
void run(const MlaPrefillArgs& args, const Queue& queue);
void run(const MergeArgs& args, const Queue& queue);
void run(const ConvArgs& args, const Queue& queue);
void run(const DeltaRuleArgs& args, const Queue& queue);
void run(const FusedMatmulArgs& args, const Queue& queue);
void run(const NormRopeArgs& args, const Queue& queue);
void run(const SampleArgs& args, const Queue& queue);
void run(const AppendTokensArgs& args, const Queue& queue);

}  // namespace ferrule::reference
