"""The CUDA kernels in csrc/cuda."""
