"""The Triton kernel, for the CUDA tensors that the CUDA library cannot serve."""
