"""Sparse latent attention and its indexer, as in DeepSeek V3.2 and GLM-5, for which vLLM has no back end on the CPU.

The indexer's keys are cached in the model's dtype. It passes on slots, where vLLM's own passes on positions.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import AttentionMetadataBuilder

from ferrule.ops.indexer import mla_indexer
from ferrule.ops.mla import mla_sparse, mla_write_cache
from ferrule.vllm.hooks import check_overrides, check_uses
from ferrule.vllm.layers.mla import FerruleMLABackend, FerruleMLAImpl, cache_scale, joined, unsupported_reasons
from ferrule.vllm.layers.runs import Run, runs_of
from ferrule.vllm.layers.selection import offer


@dataclass
class SparseMetadata:
    """To vLLM's layer every token is a decode, since each has keys of its own."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    block_table: Tensor
    slot_mapping: Tensor
    runs: list[Run]
    num_prefills: int = 0
    prefill: None = None


class SparseMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseMetadata:
        batch = common_attn_metadata
        tokens, table = batch.num_actual_tokens, batch.block_table_tensor
        runs = runs_of(batch.query_start_loc_cpu, table, batch.seq_lens)
        return SparseMetadata(tokens, batch.num_reqs, tokens, table, batch.slot_mapping, runs)


class FerruleSparseImpl(FerruleMLAImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, *arguments: Any, topk_indices_buffer: Tensor, index_group_builder: Any = None, **named: Any):
        super().__init__(*arguments, **named)
        self.topk_indices_buffer = topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM calls this after the indexer, for back ends that work on a second stream."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        queries, cache = joined(q), kv_c_and_k_pe_cache
        slots, scale = self.topk_indices_buffer[: len(queries)], cache_scale(cache, layer._k_scale)
        return mla_sparse(queries, cache, slots, self.scale, latent_dim=self.kv_lora_rank, cache_scale=scale)[0], None


class FerruleSparseBackend(FerruleMLABackend):
    @staticmethod
    def get_name() -> str:
        return "FERRULE_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type:
        return FerruleSparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any, so that it serves the indexer's cache too.


def _choose_slots(q: Tensor, k: Tensor, weights: Tensor, slots: Tensor, cache_name: str, attention_name: str) -> None:
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring its memory.
        return
    batch, attention = (context.attn_metadata[name] for name in (cache_name, attention_name))
    cache, latents = (context.no_compile_layers[name].kv_cache for name in (cache_name, attention_name))
    if cache.shape[1] != latents.shape[1] or not torch.equal(batch.block_table, attention.block_table):
        raise RuntimeError(f"{cache_name} must have the same pages as {attention_name}")
    tokens = batch.num_actual_tokens
    mla_write_cache(k[:tokens], k[:tokens, :0], cache, batch.slot_mapping[:tokens])
    for run in batch.runs:
        mla_indexer(run.of(q), run.of(weights), cache, run.block_table, run.seq_lens, slots.shape[1], out=run.of(slots))


class FerruleIndexer(deepseek_v2.Indexer):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.k_cache.head_dim, self.k_cache.dtype = self.head_dim, self.vllm_config.model_config.dtype
        self.k_cache.get_attn_backend = lambda: FerruleSparseBackend
        self._attention_name = f"{self.prefix.rpartition('.')[0]}.attn"

    def forward(self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any) -> Tensor:
        q = self.wq_b(qr)[0].unflatten(1, (self.n_head, self.head_dim))
        k, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], 1)
        k = self.k_norm(k)[:, None]
        q_rope, k_rope = rotary_emb(positions, q[..., : self.rope_dim], k[..., : self.rope_dim])
        q, k = torch.cat((q_rope, q[..., self.rope_dim :]), 2), torch.cat((k_rope, k[..., self.rope_dim :]), 2)
        # The scales that vLLM gives the weights are positive, and so change no choice.
        slots = self.topk_indices_buffer
        torch.ops.vllm.ferrule_choose_slots(q, k[:, 0], weights, slots, self.k_cache.prefix, self._attention_name)
        return slots


def install(part: str) -> None:
    check_overrides(FerruleIndexer, "forward")
    check_overrides(SparseMetadataBuilder, "__init__", "build")
    check_uses(deepseek_v2.DeepseekV2MLAAttention.__init__, "Indexer")
    direct_register_custom_op("ferrule_choose_slots", _choose_slots, mutates_args=["slots"])
    offer(
        part, FerruleSparseBackend, (True, True), lambda selector: unsupported_reasons(FerruleSparseBackend, selector)
    )
    deepseek_v2.Indexer = FerruleIndexer
