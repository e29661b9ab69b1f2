"""Prints src/formats/code_books.h. The code books are facts of the GGUF format, read from the `gguf` package."""

from typing import Any

import gguf
import numpy as np

CODE_BOOKS = {"kIq2XxsPoints": gguf.quants.IQ2_XXS}
WORDS_PER_LINE = 9

HEADER = """\
// Printed by scripts/generate_code_books.py. Each word holds four int8 coordinates of a point.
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
    words = [f"0x{word:08x}," for word in np.asarray(quant.grid).astype(np.int8).reshape(-1).view("<u4")]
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
