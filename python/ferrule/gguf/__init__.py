"""GGUF files: their reader, their tokenizers and their architectures."""
