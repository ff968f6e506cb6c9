"""PyTorch's current CUDA stream and device. The public calls cost as much as a kernel launch.

The tests run the GPU kernels on CPU tensors, whose stream and device index are both 0.
"""

from collections.abc import Callable
from functools import partial

import torch


def get_current_stream(device: torch.device) -> int:
    """The raw handle of the current stream of `device`."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def bind_getters(device: torch.device) -> tuple[Callable[[], int], Callable[[], int]]:
    """Native functions that return the current stream of `device`, and the current device."""
    if device.type != "cuda":
        return int, int
    return partial(torch._C._cuda_getCurrentRawStream, device.index), torch._C._cuda_getDevice
