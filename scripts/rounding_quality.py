"""Simulates Hopper's matmul arithmetic on a model's real weights, and prints the KL divergence that it adds."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, pad
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from quantization_quality import predictions

ROTATED_VALUES = 128
MOST_ROTATED_BITS = 5


def bf16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def dequantized(weight: Tensor, qtype: ferrule.QuantType) -> Tensor:
    """Rows are padded to whole blocks, so that a K-quant fits any width."""
    padded = pad(weight, (0, -weight.shape[1] % qtype.block_size))
    return ferrule.dequantize(ferrule.quantize(padded, qtype), qtype)[:, : weight.shape[1]]


def with_rounded_scales(weight: Tensor) -> Tensor:
    """A group's largest value stands in for its scale: their roundings are of the same size."""
    groups = weight.unflatten(1, (-1, 32))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return bf16(groups * (bf16(largest) / largest)).flatten(1)


def rotated_int8(rows: Tensor) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATED_VALUES:
        matrix = torch.kron(matrix, torch.tensor([[1, 1], [1, -1]]) / 2**0.5)
    signs = torch.tensor([(-1) ** (i & i >> 1 & 0b10101).bit_count() for i in range(ROTATED_VALUES)])
    groups = pad(bf16(rows), (0, -rows.shape[-1] % ROTATED_VALUES)).unflatten(-1, (-1, ROTATED_VALUES))
    values = (groups * signs @ matrix).flatten(-2)
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (values / scales).round() * scales


class Product(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, round_tokens: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.bias, self.round_tokens = weight, bias, round_tokens

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.round_tokens(x), self.weight, self.bias)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_1", "Q4_K", "IQ4_XS", "Q5_K", "Q6_K"])
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8-sig"))[: options.tokens])
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    original = predictions(model, ids)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}

    def predict(
        weights: dict[str, Tensor], round_weight: Callable[[Tensor], Tensor], round_tokens: Callable[[Tensor], Tensor]
    ) -> Tensor:
        for name, weight in weights.items():
            model.set_submodule(name, Product(round_weight(weight), layers[name].bias, round_tokens))
        return predictions(model, ids)

    def divergence(got: Tensor, expected: Tensor) -> str:
        return f"{kl_div(got, expected, reduction='batchmean', log_target=True):.5f}"

    print("| Type | The type itself | Added by bf16 | Added by rotated int8 |\n|---|---|---|---|")
    for qtype in (ferrule.QuantType[name.upper()] for name in options.types):
        weights = {name: dequantized(layer.weight, qtype) for name, layer in layers.items()}
        exact = predict(weights, torch.clone, torch.clone)
        cells = [divergence(exact, original), divergence(predict(weights, with_rounded_scales, bf16), exact), ""]
        if 8 * qtype.block_bytes <= MOST_ROTATED_BITS * qtype.block_size:
            cells[2] = divergence(predict(weights, rotated_int8, rotated_int8), exact)
        print(f"| {qtype.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
