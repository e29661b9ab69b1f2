"""Each model has an eager attention function of its own. Ferrule's op serves only where that is the usual formula."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ferrule.ops.attention import attention
from ferrule.transformers.modules.replacement import original_class_of
from ferrule.transformers.recognise.code import code_of
from ferrule.transformers.recognise.probe import Probe, agree, on_clean_thread

_OPS = ("add", "bmm", "div", "max", "mul", "sub", "tanh", "_softmax")
_confirmed: WeakKeyDictionary[nn.Module, dict[Any, bool]] = WeakKeyDictionary()


def eager_function(module: nn.Module) -> Callable[..., Any] | None:
    found = [value for _, name, value in code_of(original_class_of(module)).bindings if "eager_attention" in name]
    return found[0] if len(found) == 1 else None


def _probe(function: Callable[..., Any], module: Any, heads: tuple[int, int], options: dict[str, Any]) -> bool:
    probe, softcap = Probe(), options.get("softcap")
    twin = probe.twin(module, original_class_of(module))
    twin.training = False
    sinks = next(
        (twin._parameters[name] for name, each in module._parameters.items() if each is options["s_aux"]), None
    )
    scale = options["scaling"] or 1.0
    # The scores of the first sequence are small enough for a sink to count, and those of the second reach the cap.
    q = probe.random(2, heads[0], 3, 8) * torch.tensor([0.3, (softcap or 3) / 3]).view(2, 1, 1, 1) / scale
    k, v, seen = probe.random(2, heads[1], 5, 8), probe.random(2, heads[1], 5, 8), probe.random(2, 3, 5) > -0.5
    seen[..., 0] = True
    mask = torch.zeros(2, 1, 3, 5, dtype=torch.float32).masked_fill(~seen[:, None], -1e30)
    given = {name: value for name, value in (options | {"s_aux": sinks}).items() if value is not None}
    expected = probe.run(_OPS, function, twin, q, k, v, mask, **given)[0]
    got = attention(
        q.transpose(1, 2), k, v, scale=options["scaling"], causal=False, softcap=softcap, mask=seen, sinks=sinks
    )
    return agree(got.flatten(2), expected.flatten(2))


def is_usual_formula(
    function: Callable[..., Any], module: nn.Module, heads: tuple[int, int], named: dict[str, Any]
) -> bool:
    """With the options `scaling`, `softcap` and `s_aux`. One that it needs beside these fails the probe."""
    options = {name: named.get(name) for name in ("scaling", "softcap", "s_aux")}
    others = [name for name in function.__code__.co_varnames[5 : function.__code__.co_argcount] if name not in options]
    if any(named.get(name) is not None for name in (*others, "position_bias") if name != "dropout"):
        return False
    key = function, heads, options["scaling"], options["softcap"], options["s_aux"] is None
    known = _confirmed.setdefault(module, {})
    if key not in known:
        try:
            known[key] = on_clean_thread(lambda: _probe(function, module, heads, options))
        except Exception:  # Unknown code may fail in any way on a probe's input.
            known[key] = False
    return known[key]
