// `Backend::choose` for each instruction set. Call one only on a processor that has it.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cpu {

Kernel choose_portable(int args_kind, const void* args, const Queue& queue);
Kernel choose_i8mm(int args_kind, const void* args, const Queue& queue);
Kernel choose_neon(int args_kind, const void* args, const Queue& queue);
Kernel choose_amx(int args_kind, const void* args, const Queue& queue);
Kernel choose_avx512(int args_kind, const void* args, const Queue& queue);
Kernel choose_avx512bw(int args_kind, const void* args, const Queue& queue);
Kernel choose_avx2(int args_kind, const void* args, const Queue& queue);

struct GemmSteps;
/// For bf16 operands, on a processor with AVX-512 BF16. Null for an odd width.
const GemmSteps* avx512_bf16_steps(const MatmulArgs& args, bool is_batch_invariant);

}  // namespace ferrule::cpu
