"""How a file's tensor differs from the model's. Each layout can be applied and undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.gguf.architectures.settings import Config

Order = Callable[[int, Config], Tensor]
"""Given their number: for each of the file's rows or columns, the model's."""


@dataclass(frozen=True)
class Layout:
    """The steps from the model to the file, in order."""

    encode: Callable[[Tensor], Tensor] | None = None
    decode: Callable[[Tensor], Tensor] | None = None
    rows: Order | None = None
    columns: Order | None = None
    column_tiles: Callable[[Config], tuple[int, int]] | None = None
    """`(groups, size)`, where `columns` turns `[groups, members, size]` into `[members, groups, size]`."""
    shape: Callable[[torch.Size, Config], Sequence[int]] | None = None
    cut: Callable[[Tensor, Config], dict[str, Tensor]] | None = None
    """Into tensors with these names. A file may also have the model's tensor whole, and unchanged."""
    join: Callable[[list[Tensor]], Tensor] | None = None
    """Undoes `cut`, for floats. By default the rows stand end to end, and the blocks are kept."""

    def apply(self, values: Tensor, name: str, config: Config) -> dict[str, Tensor]:
        """The file's tensors, by their names within a block."""
        values = values if self.encode is None else self.encode(values.float())
        for axis, order in enumerate((self.rows, self.columns)):
            if order is not None:
                values = values.index_select(axis, order(values.shape[axis], config).to(values.device))
        values = values if self.shape is None else values.reshape(*self.shape(values.shape, config))
        return {name: values} if self.cut is None else self.cut(values, config)


def indices(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def in_pairs(count: int, head_size: int) -> Tensor:
    """The file pairs row i of a q or k head with row i + 1, where Transformers pairs it with i + half."""
    return indices(count).view(-1, 2, head_size // 2).mT.flatten()


def _q_then_k_then_v(count: int, config: Config) -> Tensor:
    """The model has each key head after its query heads, and then its value head."""
    heads = indices(count).view(config["num_key_value_heads"], -1, config["head_dim"])
    return torch.cat([each.flatten() for each in heads.tensor_split([-2, -1], 1)])


def _log_of_negative(values: Tensor) -> Tensor:
    if not (values <= 0).all():
        raise ValueError(f"must hold no value above 0, got {values.max().item()}")
    return (-values).log()


def cut_evenly(*names: str) -> Layout:
    return Layout(cut=lambda values, _: dict(zip(names, values.chunk(len(names)), strict=True)))


PAIRED = dict.fromkeys(("attn_q", "attn_k"), Layout(rows=lambda count, config: in_pairs(count, config["head_dim"])))
QKV_BY_KEY_HEAD = {"attn_qkv": Layout(rows=_q_then_k_then_v)}
OFFSET = Layout(encode=lambda values: values + 1, decode=lambda values: values - 1)
DECAY = Layout(encode=lambda values: -values.exp(), decode=_log_of_negative)
SQUEEZED = Layout(shape=lambda shape, _: [size for size in shape if size != 1] or [1])
# For every architecture.
USUAL = {"ssm_a": DECAY, "ssm_conv1d": SQUEEZED, "shortconv.conv": SQUEEZED, "ffn_gate_inp_shexp": SQUEEZED}
