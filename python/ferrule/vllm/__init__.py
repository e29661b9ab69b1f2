"""The plug-in for vLLM, which calls `register` in each of its processes."""

from ferrule.vllm.plugin import register

__all__ = ["register"]
