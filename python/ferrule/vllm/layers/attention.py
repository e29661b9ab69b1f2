"""Grouped-query attention on the CPU. vLLM keeps the metadata and the cache's pages."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from ferrule.ops.paged_attention import paged_attention, paged_write_cache
from ferrule.vllm.hooks import check_overrides
from ferrule.vllm.layers.replacement import say_why
from ferrule.vllm.layers.runs import Run, runs_of
from ferrule.vllm.layers.selection import offer


def runs_in(metadata: Any) -> list[Run]:
    """The layers of a group share their metadata, and so these."""
    if "ferrule_runs" not in vars(metadata):
        metadata.ferrule_runs = runs_of(metadata.query_start_loc, metadata.block_table, metadata.seq_lens)
    return metadata.ferrule_runs


class FerruleAttentionImpl(CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.is_ours = self.alibi_slopes is None
        if not self.is_ours:
            say_why("attention", "it has ALiBi slopes")
        self._viewed: Tensor | None = None

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's page has a row for each head and token. Here the keys of a head come before its values."""
        if kv_cache is not self._viewed:
            pages = kv_cache.view(torch.float8_e4m3fn) if kv_cache.itemsize == 1 else kv_cache
            keys, values = pages.view(*pages.shape[:2], 2, -1, self.head_size).transpose(1, 3).unbind(2)
            self._viewed, self._views = kv_cache, (keys, values)
        return self._views

    @staticmethod
    def _scales(layer: Any, kv_cache: Tensor) -> dict[str, Tensor]:
        return {"key_scale": layer._k_scale, "value_scale": layer._v_scale} if kv_cache.itemsize == 1 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.is_ours:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        if len(key) != len(slot_mapping):
            key, value = key[: len(slot_mapping)], value[: len(slot_mapping)]
        paged_write_cache(key, value, *self._caches(kv_cache), slot_mapping, **self._scales(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        batch = attn_metadata
        if not self.is_ours or batch is None or output_scale is not None:
            return super().forward(layer, query, key, value, kv_cache, batch, output, output_scale, output_block_scale)
        if not batch.causal:
            raise NotImplementedError("this attention is not causal, and needs FERRULE_VLLM_DISABLE=attention")
        for run in runs_in(batch):
            paged_attention(
                run.of(query),
                *self._caches(kv_cache),
                run.block_table,
                run.seq_lens,
                scale=self.scale,
                window=self.sliding_window if self.sliding_window > 0 else None,
                softcap=self.logits_soft_cap or None,
                sinks=self.sinks,
                out=run.of(output),
                **self._scales(layer, kv_cache),
            )
        return output


class FerruleAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "FERRULE_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return FerruleAttentionImpl


def _unsupported_reasons(selector: Any) -> list[str]:
    reasons = {
        "it is not causal": selector.attn_type != AttentionType.DECODER or selector.use_non_causal,
        "parts of a prompt see each other": selector.use_mm_prefix or selector.use_rswa,
        "a KV connector needs its layout of the cache": selector.use_kv_connector,
        f"the cache is {selector.kv_cache_dtype}": selector.kv_cache_dtype not in (None, "auto", "fp8", "fp8_e4m3"),
    }
    return [reason for reason, holds in reasons.items() if holds]


def install(part: str) -> None:
    check_overrides(FerruleAttentionImpl, "do_kv_cache_update", "forward")
    offer(part, FerruleAttentionBackend, (False, False), _unsupported_reasons)
