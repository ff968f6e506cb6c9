"""How a call runs: on which back end, on which path, and at what precision."""

import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, is_traced

_CPU = torch.device("cpu")
_FLOAT32_DEVICES = ("mps",)


class _ThreadState(threading.local):
    """Thread-local rather than a `ContextVar`, because TorchDynamo can guard on an attribute."""

    def __init__(self) -> None:
        self.backend: str | None = None  # the name given to `use_backend`


thread_state = _ThreadState()


def needs_tensor_path(device: torch.device) -> bool:
    """Whether no kernel can serve a call, so that it passes messages with tensor operations."""
    if device != _CPU and device.type not in ("cpu", "cuda"):  # `type` builds a string.
        return True
    return is_traced() and torch.onnx.is_in_onnx_export()


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """The dtype of tables, coefficients and degrees: float64, on a device that has it."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type in _FLOAT32_DEVICES else torch.float64


def to_widest_dtype(tensor: Tensor) -> Tensor:
    """`tensor` in the widest dtype of its device."""
    return tensor.to(get_widest_dtype(tensor.device))


def cache_constant[Result](build: Callable[..., Result]) -> Callable[..., Result]:
    """Cache the tensors that `build` makes from hashable constants. Do not edit them."""

    @lru_cache(maxsize=4096)
    def build_cached(*arguments: Any) -> Result:
        with torch.inference_mode(False):  # A later call may have to save them for backward.
            return build(*arguments)

    @wraps(build)
    def get_constant(*arguments: Any) -> Result:
        return build_cached(*arguments) if is_eager() else build(*arguments)

    return get_constant


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, which forbids reading `tensor` on the host."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on the values of `tensor`."""
    return is_eager() and not (is_capturing(tensor) or tensor.is_meta)


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that `x` is filtered in: half types run the whole recurrence in float32."""
    return torch.promote_types(x.dtype, torch.float32)
