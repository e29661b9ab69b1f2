"""A multi-token prediction (MTP) block, as in DeepSeek V3 and Qwen3.5: one more decoder layer that drafts tokens."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

_ATTRIBUTE = "ferrule_mtp_block"


class MtpBlock(nn.Module):
    """Takes each token with the hidden state that it was chosen from, and gives the logits of the token after it.

    Stored pickles name this class.
    """

    embed_tokens: nn.Module
    lm_head: nn.Module

    def __init__(self, decoder: Any) -> None:
        """`decoder` has one layer. Its own embedding is not used."""
        super().__init__()
        self.config, self.model, weight = decoder.config, decoder, decoder.norm.weight
        decoder.embed_tokens = nn.Identity()
        self.enorm, self.hnorm = copy.deepcopy(decoder.norm), copy.deepcopy(decoder.norm)
        self.eh_proj = nn.Linear(2 * len(weight), len(weight), bias=False, device="meta", dtype=weight.dtype)

    @property
    def device(self) -> torch.device:
        return self.enorm.weight.device

    def get_decoder(self) -> nn.Module:
        return self.model

    def forward(
        self, input_ids: Tensor, previous_hidden_states: Tensor, logits_to_keep: int, **named: Any
    ) -> CausalLMOutputWithPast:
        both = torch.cat([self.enorm(self.embed_tokens(input_ids)), self.hnorm(previous_hidden_states)], -1)
        hidden = self.model(inputs_embeds=self.eh_proj(both), **named)[0]
        return CausalLMOutputWithPast(logits=self.lm_head(hidden[:, -logits_to_keep:]))


def attach_mtp_block(model: Any, block: MtpBlock) -> None:
    """It is no child, so the model's `state_dict` and its count of parameters stay those of Transformers."""
    block.embed_tokens, block.lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    vars(model)[_ATTRIBUTE] = block.eval()


def mtp_block_of(model: Any) -> MtpBlock | None:
    return vars(model).get(_ATTRIBUTE)
