"""Replays a model's small steps on the CPU, as vLLM does with CUDA graphs on a GPU."""
