"""Prints src/formats/code_books.h. The code books are facts of the GGUF format, read from the `gguf` package."""

from typing import Any

import gguf
import numpy as np

CODE_BOOKS = {
    "kIq1Points": gguf.quants.IQ1_S,
    "kIq2XxsPoints": gguf.quants.IQ2_XXS,
    "kIq2XsPoints": gguf.quants.IQ2_XS,
    "kIq2SPoints": gguf.quants.IQ2_S,
    "kIq3XxsPoints": gguf.quants.IQ3_XXS,
    "kIq3SPoints": gguf.quants.IQ3_S,
}
WORDS_PER_LINE = 9

HEADER = """\
// Printed by scripts/generate_code_books.py. Each word is a point, in the nibbles that points.h describes.
#pragma once

#include "base/scalar.h"

// clang-format off
namespace ferrule::formats {
"""
FOOTER = """\
}  // namespace ferrule::formats
// clang-format on"""


def table(name: str, quant: Any) -> str:
    quant.init_grid()
    levels = np.searchsorted(quant.grid_map, np.asarray(quant.grid).reshape(quant.grid_shape))
    places = np.array([0, 8, 16, 24, 4, 12, 20, 28][: levels.shape[1]])
    words = [f"0x{word:08x}," for word in (levels << places).sum(1)]
    lines = [" ".join(words[start : start + WORDS_PER_LINE]) for start in range(0, len(words), WORDS_PER_LINE)]
    body = "\n    ".join(lines)
    return f"FERRULE_TABLE uint32_t {name}[{len(words)}] = {{\n    {body}\n}};\n"


if __name__ == "__main__":
    print(
        HEADER,
        *(table(name, quant) for name, quant in CODE_BOOKS.items()),
        FOOTER,
        sep="\n",
    )
