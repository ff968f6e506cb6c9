"""Whether a call is traced or transformed. TorchDynamo can trace each of these functions."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad


def is_under_func_transform() -> bool:
    """Whether a `torch.func` transform is active."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_eager() -> bool:
    """Whether tensors hold real data, so that a call may skip the dispatcher and fill caches."""
    return not (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in PyTorch 2.11 is true under `torch.compile` too."""
    if hasattr(torch.compiler, "_is_exporting_flag"):  # absent from PyTorch 2.16
        return bool(torch.compiler._is_exporting_flag)
    return torch.compiler.is_exporting()


def disable_transforms() -> Any:
    """A context that hides operations on constants from `torch.func`."""
    if torch.compiler.is_compiling() or not is_transformed():
        return nullcontext()
    return torch._C._DisableFuncTorch()


def needs_grad(tensor: Tensor | None) -> bool:
    """Whether a derivative in `tensor` may be requested. Where that is unknown, it may."""
    if tensor is None:
        return False
    if tensor.requires_grad and (torch.is_grad_enabled() or is_exporting()):
        return True
    if torch.compiler.is_compiling() or not is_transformed():
        return False
    # A transform's wrapper says nothing of the levels outside it, nor of tangents.
    return is_forward_ad_active() or is_functorch_wrapped_tensor(tensor)
