"""The replacements of vLLM's layers, one family of ops to a file."""
