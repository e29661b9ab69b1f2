"""Benchmarks of single kernels and of whole models."""
