"""A back end for multi-head latent attention. vLLM keeps the projections, the metadata and the cache's pages."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport

from ferrule.compat import concat_and_cache_mla
from ferrule.ops.mla import Attended, merge_attention, mla_decode, mla_gather_cache, mla_prefill
from ferrule.vllm.hooks import check_overrides, wrap
from ferrule.vllm.layers.replacement import missing_kernels
from ferrule.vllm.layers.selection import offer


def joined(q: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return q if isinstance(q, Tensor) else torch.cat(q, -1)


def cache_scale(cache: Tensor, scale: Tensor) -> Tensor | None:
    return scale if cache.dtype == torch.float8_e4m3fn else None


class FerruleMLAImpl(MLACommonImpl):
    supports_dcp = False
    supports_pcp = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.supports_quant_query_input = False  # FP8 queries would cost digits, and save our kernels no time.

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() > 0:
            concat_and_cache_mla(
                kv_c_normed, k_pe.squeeze(1), kv_cache, slot_mapping.flatten(), kv_cache_dtype, k_scale
            )

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        decode, cache = attn_metadata.decode, kv_c_and_k_pe_cache
        queries = joined(q).unflatten(0, (len(decode.seq_lens), -1))
        result, _ = mla_decode(
            queries,
            cache,
            decode.block_table,
            decode.seq_lens,
            self.scale,
            latent_dim=self.kv_lora_rank,
            cache_scale=cache_scale(cache, layer._k_scale),
        )
        return result.flatten(0, 1), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        prefill = attn_metadata.prefill
        starts = prefill.query_start_loc
        result = output.view(-1, self.num_heads, self.v_head_dim)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        mla_prefill(q, *self._expand(kv_c_normed, k_pe), starts, starts, self.scale, out=(result, lse))
        for chunk in prefill.chunked_context.chunks if prefill.chunked_context else ():
            rows = _gather(chunk, prefill.block_table, kv_c_and_k_pe_cache, k_scale, q.dtype)
            keys, values = self._expand(rows[:, : self.kv_lora_rank], rows[:, None, self.kv_lora_rank :])
            earlier = mla_prefill(
                q[chunk.token_slice], keys, values, chunk.query_start_loc, chunk.cu_seq_lens, self.scale, causal=False
            )
            so_far: Attended = result[chunk.token_slice], lse[chunk.token_slice]
            merge_attention(*earlier, *so_far, out=so_far)

    def _expand(self, latents: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values."""
        both = self.kv_b_proj(latents)[0].unflatten(1, (self.num_heads, -1))
        k_nope, values = both.split([self.qk_nope_head_dim, self.v_head_dim], 2)
        return torch.cat((k_nope, k_rope.expand(-1, self.num_heads, -1)), 2), values


def _gather(chunk: Any, block_table: Tensor, cache: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The cached rows of a chunk of the requests' contexts. vLLM starts each on a page."""
    page_size = cache.shape[1]
    pages = torch.arange(-(-chunk.max_seq_len // page_size), device=cache.device) + chunk.starts[:, None] // page_size
    table = block_table[chunk.request_slice].gather(1, pages.clamp_(max=block_table.shape[1] - 1))
    lengths = chunk.cu_seq_lens.diff()
    return mla_gather_cache(
        cache, table, lengths, chunk.num_context_tokens, cache_scale=cache_scale(cache, scale), dtype=dtype
    )


class FerruleMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM


class FerruleMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "FERRULE_MLA"

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type:
        return FerruleMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return FerruleMLAMetadataBuilder


def unsupported_reasons(backend: Any, selector: Any) -> list[str]:
    if reason := missing_kernels(current_platform.device_type):
        return [reason]
    if selector.kv_cache_dtype in ("float16", "bfloat16") and selector.dtype != getattr(torch, selector.kv_cache_dtype):
        return ["the cache's dtype is not the model's"]
    capability = current_platform.get_device_capability()
    return backend.validate_configuration(device_capability=capability, **selector._asdict())


def _make_layer(original: Any, *arguments: Any, **named: Any) -> None:
    """Older releases choose a latent back end without regard to the window."""
    choose = mla_attention.get_attn_backend
    if named.get("sliding_window"):
        mla_attention.get_attn_backend = partial(choose, has_sliding_window=True)
    try:
        original(*arguments, **named)
    finally:
        mla_attention.get_attn_backend = choose


def install(part: str) -> None:
    check_overrides(FerruleMLAImpl, "do_kv_cache_update", "forward_mqa", "forward_mha")
    wrap(mla_attention.MLAAttention, "__init__", _make_layer)
    offer(part, FerruleMLABackend, (True, False), partial(unsupported_reasons, FerruleMLABackend))
