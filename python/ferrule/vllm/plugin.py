"""Chooses the parts that replace vLLM's, and says which. No failure in here may keep vLLM from starting."""

import functools
import importlib
import logging
import multiprocessing
import os
import sys
from importlib.metadata import version

import ferrule

KNOWN_RELEASE = "0.33"
# Each part's module, whose `install` gets the part's name.
PARTS = {
    "rms_norm": "layers.norms",
    "gemma_rms_norm": "layers.norms",
    "gated_rms_norm": "layers.norms",
    "quant_fp8": "layers.fp8",
    "concat_quant_fp8": "layers.fp8",
    "mla": "layers.mla",
    "deltanet": "layers.deltanet",
    "gguf": "gguf.loader",
}
_DISABLE = "FERRULE_VLLM_DISABLE"
_ANY_VERSION = "FERRULE_VLLM_ANY_VERSION"

# Below vLLM's own, so that it has its handlers and its level.
_log = logging.getLogger("vllm.ferrule")


def _unsupported_reason() -> str | None:
    """It must not ask for a device: a process that has started CUDA cannot fork its workers."""
    from vllm import envs
    from vllm.platforms import current_platform

    found = version("vllm")
    if found.split(".")[:2] != KNOWN_RELEASE.split(".") and os.environ.get(_ANY_VERSION) != "1":
        return f"vLLM {found} is not the known {KNOWN_RELEASE}; {_ANY_VERSION}=1 tries it"
    if not (current_platform.is_cpu() or current_platform.is_cuda() or current_platform.is_xpu()):
        return f"there are no kernels for {type(current_platform).__name__}"
    return "VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else None


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _install(part: str) -> str | None:
    try:
        importlib.import_module(f"ferrule.vllm.{PARTS[part]}").install(part)
    except Exception as error:
        _log.debug("Ferrule's part %s failed", part, exc_info=True)
        return _reason(error)
    return None


def _install_all(disabled: set[str]) -> dict[str, str | None]:
    """For each part, why vLLM keeps its own."""
    try:
        from vllm import envs

        unsupported = _unsupported_reason()
    except Exception as error:
        unsupported = _reason(error)
    reasons = {
        part: f"{_DISABLE} names it" if {part, "all"} & disabled else unsupported or _install(part) for part in PARTS
    }
    if installed := [part for part, reason in reasons.items() if reason is None]:
        # These variables are the key of vLLM's cache of compiled models, which must tell ours from its own.
        envs.environment_variables["VLLM_FERRULE_PARTS"] = lambda: " ".join([ferrule.__version__, *installed])
    return reasons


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
    disabled = set(os.environ.get(_DISABLE, "").lower().replace(",", " ").split())
    _announce(_summary(_install_all(disabled)))
    if unknown := sorted(disabled - {*PARTS, "all"}):
        _log.warning("%s has the unknown names %r. The parts are %s.", _DISABLE, unknown, ", ".join(PARTS))
