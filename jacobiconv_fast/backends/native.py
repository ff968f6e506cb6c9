"""Packs a launch as the `JcCall` of csrc/abi.h, for the CPU, CUDA and Triton kernels."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._native import abi
from jacobiconv_fast._native.abi import DTYPES, FILTER_BACKWARD, PRODUCT, STACK, SUM, get_address
from jacobiconv_fast.backends.interface import Backend, LaunchParams, Outputs
from jacobiconv_fast.backends.masks import Masks
from jacobiconv_fast.graph import Matrix

_CALL_TEMPLATE = abi.CALL.split_at(
    *("input.data", "saved.data", "output", "table", "coefficients.data", "gamma.data"),
    *("grad_coefficients", "grad_gamma"),
)
NULL_FIELDS = (0, 0, 0, 0, 0)

type Launcher = Callable[[bytes], object]  # runs a packed `JcCall`


def get_batch_size(shape: torch.Size, kind: int) -> int:
    """The batch size of an input signal with at most one batch dimension."""
    return shape[0] if len(shape) > 2 + (kind == SUM) else 1


def empty_contiguous_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _flatten_batch(x: Tensor, has_terms: bool) -> Tensor:
    """`x` with at most one batch dimension."""
    dims = 2 + has_terms
    return x.reshape(math.prod(x.shape[:-dims]), *x.shape[-dims:]) if x.dim() > dims + 1 else x


def describe_signal(x: Tensor, has_terms: bool) -> tuple[int, ...]:
    """A `JcSignal`, for `x` with at most one batch dimension."""
    strides = x.stride()
    if len(strides) == 2:
        return x.data_ptr(), 0, strides[0], 0, strides[1]
    if not has_terms:
        return x.data_ptr(), strides[0], strides[1], 0, strides[2]
    return (x.data_ptr(), *strides) if len(strides) == 4 else (x.data_ptr(), 0, *strides)


def describe_steps(values: Tensor) -> tuple[int, ...]:
    """A `JcSteps`."""
    if values.dim() == 1:
        return values.data_ptr(), DTYPES[values.dtype], 1, values.stride(0), 0
    return values.data_ptr(), DTYPES[values.dtype], values.shape[1], *values.stride()


def _pack_call(params: LaunchParams, output: int = 0, grads: tuple[int, int] = (0, 0)) -> bytes:
    kind, x, table, coefficients, gamma, gamma_max, saved, change, rectify, masks = params
    shape = x.shape
    return abi.CALL.pack(
        kind,
        DTYPES[x.dtype],
        get_batch_size(shape, kind),
        shape[-1],
        0 if table is None else table.shape[0],
        *describe_signal(x, kind == SUM),
        *(NULL_FIELDS if saved is None else describe_signal(saved, False)),
        output,
        0 if table is None else table.data_ptr(),
        *(NULL_FIELDS if coefficients is None else describe_steps(coefficients)),
        *(NULL_FIELDS if gamma is None else describe_steps(gamma)),
        *grads,
        gamma_max is not None,
        gamma_max or 0.0,
        *((0, 0, 0, 0) if masks is None else masks.get_abi_fields()),
        0 if change is None else change.data_ptr(),
        rectify,
    )


def pack_dropout(x: Tensor, out: Tensor, masks: Masks) -> bytes:
    """A `JcDropout`, for contiguous `[rows, groups, width]` tensors."""
    signals = DTYPES[x.dtype], *x.shape[:2], x.data_ptr(), out.data_ptr()
    return abi.DROPOUT.pack(*signals, *masks.get_abi_fields())


def _upcast_half(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.itemsize == 2 else value


class NativeBackend(Backend):
    """Allocates the outputs of a launch and packs it. A subclass supplies the launcher."""

    reads_half: bool  # Otherwise half types go through float32 copies.
    fuses_basis_change = True  # The kernel reads `JcCall.change` and `JcCall.rectify`.

    @abstractmethod
    def create_launcher(self, matrix: Matrix, params: LaunchParams) -> Launcher:
        """A launcher for tensors with the metadata of those in `params`. It holds no `Matrix`."""

    def create_template(self, matrix: Matrix, params: LaunchParams) -> Callable[..., None]:
        """A function that repeats a launch on other tensors with the same metadata.

        It takes the addresses in `_CALL_TEMPLATE`, with 0 for one that is absent. The caller keeps
        `change` alive.
        """
        s0, s1, s2, s3, s4, s5, s6, s7, s8 = _CALL_TEMPLATE.unpack(_pack_call(params))[::2]
        pack, launch = _CALL_TEMPLATE.pack, self.create_launcher(matrix, params)

        def run(a0: int, a1: int, a2: int, a3: int, a4: int, a5: int, a6: int, a7: int) -> None:
            launch(pack(s0, a0, s1, a1, s2, a2, s3, a3, s4, a4, s5, a5, s6, a6, s7, a7, s8))

        return run

    def launch(
        self, matrix: Matrix, params: LaunchParams, launcher: Launcher | None = None
    ) -> Outputs:
        """`launcher` replaces the back end's own, and requires float32 or float64 tensors."""
        kind, x, table, coefficients, gamma, _, saved, _, _, _ = params
        if not self.reads_half and (
            x.itemsize == 2
            or (coefficients is not None and coefficients.itemsize == 2)
            or (gamma is not None and gamma.itemsize == 2)
        ):
            outputs = self.launch(matrix, LaunchParams._make(map(_upcast_half, params)))
            pairs: Any = zip(outputs, (x, coefficients, gamma), strict=True)
            results: Any = tuple(t if t is None else t.to(like.dtype) for t, like in pairs)
            return results  # type: ignore[no-any-return]
        if kind == STACK:
            out = x.new_empty((*x.shape[:-1], table.shape[0] + 1, x.shape[-1]))
        elif kind == SUM:
            out = x.new_empty((*x.shape[:-2], x.shape[-1]))
        elif kind >= PRODUCT and (row_count := matrix.pattern.shape[0]) != x.shape[-2]:
            out = x.new_empty((*x.shape[:-2], row_count, x.shape[-1]))
        else:  # `new_empty` takes twice as long.
            out = empty_contiguous_like(x)
        grad_coefficients, grad_gamma, addresses = None, None, (0, 0)
        if kind == FILTER_BACKWARD:
            grad_coefficients = empty_contiguous_like(coefficients)
            grad_gamma = None if gamma is None else empty_contiguous_like(gamma)
            addresses = grad_coefficients.data_ptr(), get_address(grad_gamma)
        if not (x.numel() and out.numel()):
            grads = [
                grad if grad is None else grad.zero_() for grad in (grad_coefficients, grad_gamma)
            ]
            return out.zero_(), grads[0], grads[1]
        if x.dim() > 3:
            saved = saved if saved is None else _flatten_batch(saved, False)
            params = params._replace(x=_flatten_batch(x, kind == SUM), saved=saved)
        launcher = launcher or self.create_launcher(matrix, params)
        launcher(_pack_call(params, out.data_ptr(), addresses))
        return out, grad_coefficients, grad_gamma
