"""Compares the files of `ferrule quantize` with those of `llama-quantize`, which must be on PATH."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ferrule import read_gguf
from ferrule.transformers.loading.gguf_model import build_original_model

WINDOW = 512


@torch.no_grad()
def predictions(model: Any, ids: Tensor) -> Tensor:
    return torch.cat([model(window[None]).logits[0].log_softmax(-1) for window in ids.split(WINDOW)])


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="on which the KL divergence is measured")
    parser.add_argument("calibration", help="another text")
    parser.add_argument("--types", nargs="+", default=["q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m"])
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8-sig"))[: options.tokens])
    expected = predictions(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), ids)
    quantize = sys.executable, "-m", "ferrule", "quantize", "--json", options.model

    def cell(path: Path) -> str:
        """The weights are dequantised, so that no kernel's rounding counts."""
        got = predictions(build_original_model(read_gguf(path), torch.float32), ids)
        divergence = torch.nn.functional.kl_div(got, expected, reduction="batchmean", log_target=True)
        return f"{divergence:.4f}, {path.stat().st_size / 2**20:.1f} MiB"

    print("| Type | `llama-quantize` | `ferrule quantize` | With `--calibrate` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        floats, path = Path(folder, "floats.gguf"), Path(folder, "quantised.gguf")
        run(*quantize, floats, "--type", "f32")
        for name in options.types:
            own, cells = (*quantize, path, "--type", name), []
            for command in (("llama-quantize", floats, path, name), own, (*own, "--calibrate", options.calibration)):
                run(*command)
                cells.append(cell(path))
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
