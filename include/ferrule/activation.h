#pragma once

#include <cstdint>

namespace ferrule {

enum class Activation : std::uint8_t { kSilu = 0, kSigmoid = 1 };

}  // namespace ferrule
