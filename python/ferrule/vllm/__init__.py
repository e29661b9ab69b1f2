"""The plug-in for vLLM, which calls `register` in each of its processes."""

from ferrule.vllm.registration import register

__all__ = ["register"]
