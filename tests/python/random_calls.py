"""Random valid calls of every op, by family. A call's arguments all go by name."""

import math
from itertools import accumulate

import torch

import ferrule
from ferrule import QuantType
from ferrule.ops.elementwise import KINDS

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ENCODED_TYPES = [each for each in QuantType if each.can_quantize]
# Around the widths of vectors and tiles.
SIZES = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 256]


class Dice:
    """Makes the arguments of one call."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = rng.choice(FLOATS)

    def pick(self, *options):
        return self.rng.choice(options)

    def count(self, most=4):
        return 0 if self.rng.random() < 0.02 else self.rng.randint(1, most)

    def size(self):
        return self.rng.choice(SIZES)

    def outer(self):
        return [self.count() for _ in range(self.rng.randint(0, 3))]

    def values(self, *shape, deviation=1.0):
        return torch.empty(shape, dtype=self.dtype).normal_(0, deviation)

    def parameter(self, *shape, deviation=1.0):
        return torch.empty(shape, dtype=self.rng.choice(FLOATS)).normal_(0, deviation)

    def indices(self, numbers, *shape):
        return torch.tensor(numbers, dtype=self.pick(torch.int32, torch.int64)).view(shape or (-1,))

    def below(self, least, limit, *shape):
        return self.indices([self.rng.randrange(least, limit) for _ in range(math.prod(shape))], *shape)

    def slots(self, limit, count):
        return [self.pick(slot, slot, slot, -1) for slot in self.rng.sample(range(limit), count)]

    def starts(self, lengths):
        return self.indices([0, *accumulate(lengths)])

    def maybe(self, value):
        return self.pick(value, None)


def _norm(dice, width=None):
    x = dice.values(*dice.outer(), width or dice.size())
    return {"x": x, "weight": dice.maybe(dice.parameter(x.shape[-1])), "eps": dice.pick(1e-6, 0.1)}


def norms(dice):
    named = _norm(dice)
    other = dice.values(*named["x"].shape)
    op = dice.pick("rms_norm", "add_rms_norm", "add_rms_norm_", "gated_rms_norm", "layer_norm")
    if op == "layer_norm":
        return op, named | {"bias": dice.maybe(dice.parameter(other.shape[-1])), "weight_offset": dice.pick(0.0, 1.0)}
    if op != "gated_rms_norm":
        return op, named | {"weight_offset": dice.pick(0.0, 1.0)} | ({} if op == "rms_norm" else {"residual": other})
    return op, named | {
        "gate": dice.maybe(other),
        "activation": dice.pick("silu", "sigmoid"),
        "norm_before_gate": dice.pick(True, False),
        "group_size": dice.maybe(math.gcd(other.shape[-1], dice.size())),
    }


def fp8(dice):
    named = _norm(dice)
    x, scale = named["x"], torch.tensor([dice.pick(0.003, 0.1)])
    op = dice.pick("quantize_fp8", "rms_norm_fp8", "add_rms_norm_fp8_", "concat_quantize_fp8")
    if op == "concat_quantize_fp8":
        return op, {"q_nope": x, "q_rope": dice.values(*x.shape[:-1], dice.size()), "scale": scale}
    scaling = {
        "scale": dice.pick(None, None, scale),
        "per": dice.pick("tensor", "token", "group"),
        "group_size": math.gcd(x.shape[-1], dice.size()),
        "scale_ub": dice.maybe(torch.tensor([1.5])),
    }
    if op == "quantize_fp8":
        return op, {"x": x} | scaling
    other = {"gate": dice.maybe(dice.values(*x.shape))} if op == "rms_norm_fp8" else {"residual": dice.values(*x.shape)}
    return op, named | other | scaling | {"weight_offset": dice.pick(0.0, 1.0)}


def quantised(dice):
    qtype, experts, rows = dice.pick(*ENCODED_TYPES), dice.pick(1, 3), dice.pick(*SIZES[:12])
    width = dice.size() if qtype.block_size == 1 else qtype.block_size * dice.pick(1, 1, 2, 3)
    op = dice.pick("quantize", "dequantize", "quantized_embedding", "quantized_matmul", "quantized_moe")
    if op == "quantize":
        return op, {"values": dice.values(*dice.outer(), width), "qtype": qtype}
    values = torch.randn(*[experts] * (op == "quantized_moe"), rows, width) * width**-0.5
    named = {"weight": ferrule.quantize(values, qtype), "qtype": qtype}
    if op == "quantized_matmul":
        return op, named | {"x": dice.values(*dice.outer(), width)}
    if op == "quantized_moe":
        tokens, chosen = dice.count(9), dice.count(3)
        x = dice.values(tokens, *dice.pick([], [chosen]), width)
        bias = dice.maybe(dice.parameter(experts, rows))
        return op, named | {"x": x, "expert_ids": dice.below(-1, experts, tokens, chosen), "bias": bias}
    ids = {} if op == "dequantize" else {"ids": dice.below(0, rows, dice.count(), dice.count())}
    return op, named | ids | {"dtype": dice.dtype}


def feed_forward(dice):
    outer, width = dice.outer(), dice.size()
    x = dice.values(*outer, width)
    op = dice.pick("linear", "swiglu", "geglu", "sigmoid_glu", "multiply_add", "moe_route", "moe_combine", "sample")
    if op == "sample":
        seeds = torch.randint(-99, 99, outer)
        options = {"top_k": dice.pick(0, 1, 5), "temperature": dice.pick(1.0, 0.5), "min_p": dice.pick(0.0, 0.11)}
        return op, {"logits": x, "seeds": dice.maybe(seeds), "seen": x > 0.5, "repetition_penalty": 2.0} | options
    if op == "linear":
        weight = dice.values(dice.pick(*SIZES[:12]), width, deviation=width**-0.5)
        return op, {"x": x, "weight": weight, "bias": dice.maybe(dice.values(len(weight)))}
    if op == "multiply_add":
        return op, {"x": x, "factor": dice.maybe(dice.parameter(width)), "addend": dice.maybe(dice.parameter(*x.shape))}
    if op == "moe_combine":
        chosen = dice.count()
        return op, {"results": dice.values(*outer, chosen, width), "weights": dice.parameter(*outer, chosen)}
    if op != "moe_route":
        return op, {"gate": x, "up": dice.parameter(*dice.pick(x.shape, [width]))}
    groups, sigmoid = math.gcd(width, dice.pick(1, 4)), dice.pick(True, False)
    top_groups = dice.rng.randint(1, groups)
    return op, {
        "logits": (8 * x).round() / 8,  # Ties are exact, and rounding cannot change another choice.
        "top_k": dice.rng.randint(1, min(width // groups * top_groups, 8)),
        "normalize": dice.pick(True, False),
        "sigmoid": sigmoid,
        "groups": groups,
        "top_groups": top_groups,
        "scale": dice.pick(1.0, 2.5),
    }


def activations(dice):
    x, kind = dice.values(*dice.outer(), dice.size(), deviation=3.0), dice.pick("silu", *KINDS)
    if dice.pick(True, False):
        return "activation", {"x": x, "kind": kind}
    return "glu", {
        "gate": x,
        "up": dice.parameter(*dice.pick(x.shape, x.shape[-1:]), deviation=3.0),
        "kind": kind,
        "alpha": dice.pick(1.0, 1.702) if kind == "silu" else 1.0,
        "limit": dice.maybe(2.5),
        "up_offset": dice.pick(0.0, 1.0),
    }


def _cos_sin(dice, batch, tokens):
    frequencies, axes = dice.size(), dice.pick(0, 1, 3)
    return {
        "positions": dice.below(0, dice.pick(100, 5_000_000), *[axes] * (axes > 0), batch, tokens),
        "inv_freq": dice.parameter(frequencies).sigmoid(),
        "axes": dice.below(0, axes, frequencies) if axes else None,
        "scale": dice.pick(1.0, 1.25),
        "dtype": dice.dtype,
    }


def attention(dice):
    batch, tokens, key_heads, size = dice.count(3), dice.count(), dice.pick(1, 2), dice.pick(2, 6, 16, 40, 64, 128)
    capacity = tokens + dice.pick(*SIZES[:16])
    q = dice.values(batch, tokens, key_heads * dice.pick(1, 3), size)
    caches = {name: dice.values(batch, key_heads, capacity, size) for name in ("key_cache", "value_cache")}
    op = dice.pick("rope", "rope_write_cache", "rope_cos_sin", "attention", "attention")
    if op == "rope_cos_sin":
        return op, _cos_sin(dice, batch, tokens)
    if op == "attention":
        causal = dice.pick(True, True, False)
        return op, caches | {
            "q": q,
            "seq_lens": dice.maybe(dice.below(0, capacity + 1, batch)),
            "scale": dice.pick(0.5, -1) * size**-0.5,
            "causal": causal,
            "window": dice.maybe(dice.size()) if causal else None,
            "softcap": dice.maybe(2.0),
            "mask": dice.maybe(torch.rand(batch, dice.pick(1, tokens), capacity) < 0.7),
            "sinks": dice.maybe(dice.parameter(q.shape[2], deviation=3.0)),
        }
    angles = torch.randn(dice.pick(1, batch), tokens, dice.rng.randint(1, size // 2)).repeat(1, 1, 2)
    k = dice.values(batch, tokens, key_heads, size)
    named = {"q": q, "k": k, "cos": angles.cos().to(dice.dtype), "sin": angles.sin().to(dice.dtype)}
    if op == "rope":
        return op, named | {"pairs": dice.pick("halves", "adjacent", "adjacent_to_halves")}
    slots = dice.indices([slot for _ in range(batch) for slot in dice.slots(capacity, tokens)], batch, tokens)
    return op, named | caches | {"v": dice.values(*k.shape), "slots": slots}


def paged_attention(dice):
    count, key_heads, size, page = dice.count(3), dice.pick(1, 2), dice.pick(6, 16, 40, 64, 128), dice.pick(1, 5, 16)
    named = {name: dice.values(4, page, key_heads, size) for name in ("key_cache", "value_cache")}
    if dice.pick(True, False, False):
        named = {name: cache.to(torch.float8_e4m3fn) for name, cache in named.items()}
        named |= {"key_scale": torch.tensor([0.5]), "value_scale": torch.tensor(2.0)}
    if dice.pick(True, False, False):
        heads = {name: dice.values(count, key_heads, size) for name in "kv"}
        return "paged_write_cache", named | heads | {"slots": dice.indices(dice.slots(4 * page, count), count)}
    q = dice.values(count, dice.count(), key_heads * dice.pick(1, 3, 8), size)
    return "paged_attention", named | {
        "q": q,
        "block_table": dice.below(0, 4, count, 3),
        "seq_lens": dice.below(0, 3 * page + 1, count),
        "scale": dice.pick(0.5, -1) * size**-0.5,
        "window": dice.maybe(dice.size()),
        "softcap": dice.maybe(2.0),
        "sinks": dice.maybe(dice.parameter(q.shape[2], deviation=3.0)),
    }


def _dense_attention(dice, op):
    heads, (size, value_size) = dice.pick(1, 2), dice.pick((192, 128), (8, 8), (33, 7), (64, 16))
    queries, keys = ([dice.pick(0, 1, 2, 17, 40) for _ in range(2)] for _ in range(2))
    if op == "merge_attention":
        outs = {name: dice.values(queries[0], heads, value_size) for name in ("out_a", "out_b")}
        return outs | {name: torch.randn(queries[0], heads).clamp(min=-1).add(1).log() for name in ("lse_a", "lse_b")}
    return {
        "q": dice.values(sum(queries) + dice.pick(0, 2), heads, size),
        "k": dice.values(sum(keys), heads, size),
        "v": dice.values(sum(keys), heads, value_size),
        "cu_seqlens_q": dice.starts(queries),
        "cu_seqlens_k": dice.starts(keys),
        "scale": size**-0.5,
        "causal": dice.pick(True, False),
    }


def latent_attention(dice):
    op = dice.pick(
        "mla_write_cache",
        "mla_gather_cache",
        "mla_decode",
        "mla_decode",
        "mla_prefill",
        "merge_attention",
        "mla_sparse",
        "mla_indexer",
    )
    if op in ("mla_prefill", "merge_attention"):
        return op, _dense_attention(dice, op)
    (latent, turned), page = dice.pick((512, 64), (32, 16), (9, 2), (64, 8)), dice.pick(1, 5, 16)
    cache, scale = dice.values(4, page, latent + turned), dice.pick(None, None, torch.tensor([0.5]))
    named = {"cache": cache if scale is None else cache.to(torch.float8_e4m3fn), "cache_scale": scale}
    count = dice.count(3)
    if op == "mla_write_cache":
        slots = dice.indices(dice.slots(4 * page, count), count)
        return op, named | {"latent": dice.values(count, latent), "k_rope": dice.values(count, turned), "slots": slots}
    if op == "mla_sparse":
        q, slots = (
            dice.values(count, dice.pick(1, 3, 20), latent + turned),
            dice.below(-3, 4 * page, count, dice.count(40)),
        )
        return op, named | {"q": q, "slots": slots, "scale": latent**-0.5, "latent_dim": latent}
    named |= {"block_table": dice.below(0, 4, count, 3), "seq_lens": dice.below(0, 3 * page + 1, count)}
    if op == "mla_gather_cache":
        return op, named | {"total": int(named["seq_lens"].sum()) + dice.pick(0, 3)}
    q = dice.values(count, dice.count(2), dice.pick(1, 3, 16), latent + turned)
    if op == "mla_indexer":  # Whole numbers give exact scores.
        size = min(latent + turned, 128)
        keys, q = named["cache"][..., :size].float().round().to(named["cache"].dtype), q[..., :size].round()
        return op, named | {
            "q": q,
            "weights": dice.parameter(*q.shape[:3]).round(),
            "cache": keys,
            "top_k": dice.count(9),
        }
    return op, named | {"q": q, "scale": latent**-0.5, "latent_dim": latent}


def deltanet(dice):
    is_drafted, count = dice.pick(True, False, False), dice.count(3)
    lengths = [dice.pick(1, 2, 3) if is_drafted else dice.pick(0, 1, 1, 2, 13, 35) for _ in range(count)]
    tokens, columns = sum(lengths) + dice.pick(0, 2), 3 if is_drafted else 1
    pool = max(count * columns, 1)
    named = {
        "cu_seqlens": dice.starts(lengths),
        "slots": dice.indices(dice.slots(pool, count * columns), count, *[columns] * is_drafted),
        "pad_slot": dice.pick(-1, 0),
        "has_initial_state": dice.maybe(torch.rand(count) < 0.7),
        "num_accepted": dice.below(1, 4, count) if is_drafted else None,
    }
    if dice.pick(True, False):
        channels, width = dice.size(), dice.pick(4, 4, 1, 2, 5)
        return "causal_conv1d", named | {
            "x": dice.values(tokens, channels),
            "weight": dice.pick(dice.values, dice.parameter)(channels, width, deviation=0.5),
            "state": dice.parameter(pool, channels, width - 2 + columns),
            "bias": dice.maybe(dice.parameter(channels)),
            "activation": dice.pick("silu", "silu", "sigmoid", None),
        }
    heads, (size, value_size) = dice.pick(1, 2), dice.pick((128, 64), (16, 32), (5, 3), (16, 9), (32, 32))
    gates = dice.pick([heads], [heads], [heads, size])
    raw = dice.maybe({"a_log": dice.parameter(heads), "dt_bias": dice.parameter(*gates)}) or {}
    return "gated_delta_rule", named | raw | {
        "q": dice.values(tokens, 1, size),
        "k": dice.values(tokens, 1, size),
        "v": dice.values(tokens, heads, value_size),
        "g": -dice.parameter(tokens, *gates).abs() / 4,
        "beta": dice.parameter(tokens, heads).sigmoid(),
        "state": dice.parameter(pool, heads, value_size, size),
        "scale": 1.0,
    }


FAMILIES = [norms, fp8, quantised, feed_forward, activations, attention, paged_attention, latent_attention, deltanet]
