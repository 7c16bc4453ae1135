"""Fused kernels, each held by tests to one plain PyTorch definition."""
