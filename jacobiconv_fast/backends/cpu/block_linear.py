"""Selects and launches the kernel of csrc/cpu/block_linear.cpp. `ops.block_linear` has shapes."""

import torch
from torch import Tensor

from jacobiconv_fast._native import cpu_library
from jacobiconv_fast._native.abi import BLOCK_LINEAR, DTYPES, get_address
from jacobiconv_fast.backends.native import NULL_FIELDS, describe_signal

_NULL_WEIGHT = (0, 0, 0, 0)
_MIN_ROWS, _MIN_PRODUCTS, _MAX_WEIGHT_BYTES = 256, 2**22, 2**17
_MIN_UNCACHED_BYTES = 2**23  # of x


def is_kernel_faster(x: Tensor, weight: Tensor, has_addend: bool) -> bool:
    """Its products are as fast as MKL's, so it gains where it saves passes over memory."""
    return (
        (has_addend or weight.dim() == 3 or x.nbytes >= _MIN_UNCACHED_BYTES)
        and x.shape[0] >= _MIN_ROWS
        and x.shape[0] * weight.numel() >= _MIN_PRODUCTS
        and weight.nbytes <= _MAX_WEIGHT_BYTES
        and x.stride(1) == 1
        and cpu_library.instruction_set != "baseline"
    )


def _describe_weight(weight: Tensor) -> tuple[int, ...]:
    strides = weight.stride()
    return (weight.data_ptr(), *strides) if len(strides) == 3 else (weight.data_ptr(), 0, *strides)


def _run(x: Tensor, weight: Tensor, rectify: bool, *fields: int) -> None:
    *blocks, out_channels, in_channels = weight.shape
    sizes = DTYPES[x.dtype], x.shape[0], blocks[0] if blocks else 1, in_channels, out_channels
    inputs = *describe_signal(x, False), *_describe_weight(weight)
    call = BLOCK_LINEAR.pack(*sizes, rectify, *inputs, *fields)
    cpu_library.get_library().jc_cpu_run_block_linear(call)


def run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, rectify: bool
) -> Tensor:
    out = x.new_empty((x.shape[0], weight.numel() // weight.shape[-1]))
    arrays = [tensor if tensor is None else tensor.contiguous() for tensor in (bias, addend, out)]
    _run(x, weight, rectify, *map(get_address, arrays), *NULL_FIELDS, 0, *_NULL_WEIGHT)
    return out


def run_backward(
    grad: Tensor, x: Tensor, weight: Tensor, rectified: Tensor | None, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight, the bias and the addend. `rectified` is a result of ReLU."""
    # A hook on saved tensors may return them with other strides.
    x = x.contiguous() if needs[1] and x.stride(1) != 1 else x
    rectified = rectified if rectified is None else rectified.contiguous()
    rectify = rectified is not None
    grad_x = x.new_empty(x.shape) if needs[0] else None
    grad_weight = torch.empty_like(weight) if needs[1] else None
    grad_bias = x.new_empty(grad.shape[1]) if needs[2] else None
    masked = x.new_empty(grad.shape) if needs[3] and rectify else None
    arrays = map(get_address, (grad_bias, masked, rectified))
    weight_fields = _NULL_WEIGHT if grad_weight is None else _describe_weight(grad_weight)
    grads = *describe_signal(grad, False), get_address(grad_x), *weight_fields
    _run(x, weight, rectify, *arrays, *grads)
    return grad_x, grad_weight, grad_bias, grad if needs[3] and not rectify else masked
