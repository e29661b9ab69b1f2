"""Measures how large each input of each matrix is on a text, so that quantising can spare the columns that matter."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.progress import Progress
from ferrule.transformers.modules.quantized import QuantizedMatrix

_WINDOW = 512


class _Squares:
    """The sums of one matrix's squared inputs, or those of each expert."""

    def __init__(self, module: QuantizedMatrix) -> None:
        *experts, _, width = module.shared.packed.shape
        self._has_experts = bool(experts)
        self._sums = torch.zeros(*experts or [1], width, device=module.shared.packed.device)
        self._counts = torch.zeros_like(self._sums[:, :1])

    def add(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        squares = arguments[0].float().square()
        if not self._has_experts:
            self._sums += squares.flatten(0, -2).sum(0)
            self._counts += squares.shape[:-1].numel()
            return
        ids = arguments[1]
        rows = (squares if squares.dim() == 3 else squares[:, None]).expand(*ids.shape, -1)[ids >= 0]
        self._sums.index_add_(0, ids[ids >= 0], rows)
        self._counts.index_add_(0, ids[ids >= 0], torch.ones_like(rows[:, :1]))

    def means(self) -> Tensor | None:
        """None if the matrix was never called. An expert that few tokens chose leans on the others."""
        if not self._counts.any() or not self._sums.isfinite().all():
            return None
        overall = self._sums.sum(0) / self._counts.sum()
        return ((self._sums + overall) / (self._counts + 1) if self._has_experts else overall).cpu()


def measure_importance(model: Any, ids: list[int], begin: list[int], progress: Progress) -> dict[str, Tensor]:
    """By the keys of a quantised model's matrices. Each window of `ids` starts with `begin`."""
    head = model.get_output_embeddings()
    matrices = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, QuantizedMatrix) and not isinstance(module, nn.Embedding) and module is not head
    }
    squares = {path: _Squares(module) for path, module in matrices.items()}
    window = min(_WINDOW, getattr(model.config.get_text_config(), "max_position_embeddings", _WINDOW)) - len(begin)
    with ExitStack() as hooks, torch.no_grad():
        for path, module in matrices.items():
            hooks.callback(module.register_forward_pre_hook(squares[path].add).remove)
        for start in range(0, len(ids), window):
            progress("calibrating", start + 1, len(ids))
            model.base_model(torch.tensor([begin + ids[start : start + window]], device=model.device), use_cache=False)
    return {f"{path}.weight": means for path, each in squares.items() if (means := each.means()) is not None}
