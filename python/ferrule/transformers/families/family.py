"""What Ferrule needs to know of a family of models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    package: str
    """Its folder in `transformers.models`."""
    model_types: tuple[str, ...]
    class_prefix: str
    """What the names of its `RMSNorm`, `RMSNormGated` and `DecoderLayer` classes start with."""
    norm_offset: float = 0.0
    """The `weight_offset` of its norms, but for the gated ones."""
    norms_branches: bool = False
    """The attention's and the MLP's results are normalised before they join the residual."""
    embedding_classes: tuple[str, ...] = ()
    is_latent: bool = False
    is_hybrid: bool = False
    """Most layers are Gated DeltaNet. The others' attention has a gate, and so has a shared expert."""
    turns_adjacent_pairs: bool = False
    attention_arguments: tuple[str, ...] = ("position_embeddings", "attention_mask", "cache")
    caps_scores: bool = False
    norms_heads_first: bool = False
    """Its norms of q and k see `[B, heads, S, D]`."""
    turns_by_layer_type: bool = False
    """Each type of layer has rotary frequencies of its own."""
    turns_by_axes: bool = False
    """A token has a position in time, height and width."""

    @property
    def modeling_module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"
