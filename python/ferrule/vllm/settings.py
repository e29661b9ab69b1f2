"""The plug-in's environment variables."""

import os

DISABLE = "FERRULE_VLLM_DISABLE"
ENABLE = "FERRULE_VLLM_ENABLE"


def parts_named_by(variable: str) -> set[str]:
    return set(os.environ.get(variable, "").lower().replace(",", " ").split())
