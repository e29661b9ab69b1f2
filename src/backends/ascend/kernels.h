// Each puts the aclnn ops for an argument struct into a sequence.
#pragma once

#include "backends/ascend/sequence.h"

namespace ferrule::ascend {

void compose(Sequence& ops, const CopyArgs& args);
void compose(Sequence& ops, const NormArgs& args);
void compose(Sequence& ops, const LayerNormArgs& args);
/// Only for the two steps of the split route: an activation, or a multiplication in place.
void compose(Sequence& ops, const GateArgs& args);

}  // namespace ferrule::ascend
