"""Kimi Linear for the CPU. vLLM's class for NVIDIA calls CUDA kernels, while that for AMD has generic layers."""

from vllm.models.kimi_k3.amd import linear

# It only merges matrices for one GPU, and starts CUDA to look for that.
linear.KimiMoE.process_weights_after_loading = lambda layer: None

KimiLinearForCausalLM = linear.KimiLinearForCausalLM
