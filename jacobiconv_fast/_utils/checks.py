"""Checks of the dense arguments that the functions and layers share."""

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import to_widest_dtype

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_signal(name: str, x: Tensor, dims: tuple[str, ...] = ("N", "C")) -> None:
    """Raise unless `x` is a dense floating tensor that ends in `dims`."""
    if not isinstance(x, Tensor):
        hint = "; a polynomial filter needs edges within one node type" * isinstance(x, tuple)
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}{hint}")
    if x.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, float64, bfloat16 or float16, not {x.dtype};"
            f" use {name}.float()"
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not {x.layout}; use {name}.to_dense()")
    if x.dim() < len(dims):
        raise ValueError(
            f"{name} must have shape [..., {', '.join(dims)}], not {list(x.shape)};"
            f" for one channel use {name}[..., None]"
        )


def check_steps(name: str, values: Tensor, x: Tensor, steps: int | None = None) -> Tensor:
    """`values` as a floating tensor, if it is `[steps]` or `[steps, C]` and on x's device."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    shape = values.shape
    # `in` would compare symbolic sizes by identity.
    is_valid = len(shape) == 1 or (len(shape) == 2 and (shape[1] == x.shape[-1] or shape[1] == 1))
    if not is_valid or (shape[0] == 0 if steps is None else shape[0] != steps):
        rows = "K+1" if steps is None else steps
        raise ValueError(
            f"{name} must have shape [{rows}] or [{rows}, {x.shape[-1]}] for x of shape"
            f" {list(x.shape)}, not {list(shape)}"
        )
    if values.device != x.device:
        raise ValueError(
            f"x is on {x.device} but {name} is on {values.device}; move one of them with .to()"
        )
    if values.layout != torch.strided or values.is_complex():
        raise TypeError(f"{name} must be dense and real, not {values.type()}")
    return values if values.dtype in _FLOATS else to_widest_dtype(values)


def check_channel_count(count: int, channels: int) -> None:
    """Raise unless x's `count` channels are as many as a filter layer's `channels`."""
    if count != channels:
        raise ValueError(f"x has {count} channels, but the layer has {channels}")


def check_in_channels(x: Tensor, in_channels: int) -> None:
    """Raise unless `x` has that many features."""
    if x.shape[-1] != in_channels:
        raise ValueError(f"x has {x.shape[-1]} features, but in_channels is {in_channels}")


def check_probability(name: str, value: float) -> float:
    """`value`, if it is from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return value
