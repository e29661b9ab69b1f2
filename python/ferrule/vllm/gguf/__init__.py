"""The loader and the layers with which vLLM serves a GGUF file."""
