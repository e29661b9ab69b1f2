"""Chooses the parts that replace vLLM's, and says which. No failure in here may keep vLLM from starting."""

import functools
import importlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable

import ferrule
from ferrule.vllm.settings import DISABLE, ENABLE, parts_named_by

# Each part's module, whose `install` gets the part's name.
PARTS = {
    "rms_norm": "layers.norms",
    "gemma_rms_norm": "layers.norms",
    "gated_rms_norm": "layers.norms",
    "quant_fp8": "layers.fp8",
    "concat_quant_fp8": "layers.fp8",
    "mla": "layers.mla",
    "deltanet": "layers.deltanet",
    "kda": "layers.kda",
    "gguf": "gguf.loader",
    "activations": "layers.activations",
    "linear": "layers.linear",
    "experts": "layers.experts",
    "attention": "layers.attention",
    "sparse_mla": "layers.sparse_mla",
    "replay": "replay.steps",
}
_CPU_PARTS = ("activations", "linear", "experts", "attention", "sparse_mla", "replay")
# These can also be asked for by name, so they compare themselves with vLLM's when a back end is chosen.
_BACKENDS = ("mla", "attention")

# Below vLLM's own, so that it has its handlers and its level.
_log = logging.getLogger("vllm.ferrule")


def _prepare() -> str | None:
    """Why no part can be used. It must not ask for a device: a process that has started CUDA cannot fork."""
    from vllm.platforms import current_platform

    from ferrule.vllm import invariance

    if not (current_platform.is_cpu() or current_platform.is_cuda() or current_platform.is_xpu()):
        return f"there are no kernels for {type(current_platform).__name__}"
    invariance.install()
    if current_platform.is_cpu():
        from ferrule.vllm import cpu_rope

        cpu_rope.install()
    return None


def _install(part: str) -> str | None:
    from vllm.platforms import current_platform

    from ferrule.vllm.defaults import slower_reason

    if part in _CPU_PARTS and not current_platform.is_cpu():
        return "they are for the CPU"
    if part not in _BACKENDS and (reason := slower_reason(part)):
        return reason
    importlib.import_module(f"ferrule.vllm.{PARTS[part]}").install(part)
    return None


def _attempt(step: Callable[[], str | None]) -> str | None:
    try:
        return step()
    except Exception as error:
        _log.debug("A part of Ferrule failed", exc_info=True)
        return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _install_all(disabled: set[str]) -> dict[str, str | None]:
    """For each part, why vLLM keeps its own."""
    reasons = dict.fromkeys(PARTS if "all" in disabled else disabled, f"{DISABLE} names it")
    unusable = None if "all" in disabled else _attempt(_prepare)
    found = {part: reasons.get(part) or unusable or _attempt(functools.partial(_install, part)) for part in PARTS}
    if installed := [part for part, reason in found.items() if reason is None]:
        from vllm import envs

        # These variables are the key of vLLM's cache of compiled models, which must tell ours from its own.
        envs.environment_variables["VLLM_FERRULE_PARTS"] = lambda: " ".join([ferrule.__version__, *installed])
    return found


def _summary(reasons: dict[str, str | None]) -> str:
    def parts_with(reason: str | None) -> str:
        return ", ".join(part for part, each in reasons.items() if each == reason)

    kept = (f" vLLM keeps {parts_with(reason)} ({reason})." for reason in dict.fromkeys(reasons.values()) if reason)
    return f"Ferrule {ferrule.__version__} replaces {parts_with(None) or 'nothing'}.{''.join(kept)}"


def _announce(line: str) -> None:
    if multiprocessing.current_process().name != "MainProcess":
        _log.debug("%s", line)
    elif _log.hasHandlers():
        _log.info("%s", line)
    elif os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper() in ("DEBUG", "INFO"):
        print(line, file=sys.stderr)  # vLLM loads its plug-ins before it sets up its log.


@functools.cache
def register() -> None:
    _announce(_summary(_install_all(parts_named_by(DISABLE))))
    for variable in (DISABLE, ENABLE):
        if unknown := sorted(parts_named_by(variable) - {*PARTS, "all"}):
            _log.warning("%s has the unknown names %r. The parts are %s.", variable, unknown, ", ".join(PARTS))
