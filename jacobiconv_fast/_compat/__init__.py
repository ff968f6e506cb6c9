"""Workarounds for particular versions of PyTorch and PyG."""
