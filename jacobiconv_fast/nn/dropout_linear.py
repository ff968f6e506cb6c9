"""Dropout and a linear layer in one pass over dense or sparse features."""

from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._compat.tensors import tree_map_only
from jacobiconv_fast._utils.checks import check_in_channels, check_probability, check_signal
from jacobiconv_fast.ops.linear import apply_dropout, apply_dropout_linear


class DropoutLinear(torch.nn.Linear):
    """A `torch.nn.Linear` that drops each input with probability `p` while training.

    It computes dropout(x, p) Wᵀ + bias, as `[..., out_channels]`. `x` is a dense
    `[..., in_channels]` or a sparse `[N, in_channels]`. On the CPU its zeros cost only the time to
    read them. Masks follow `torch.manual_seed`, and do not depend on x's layout.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        p: float = 0.0,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, bias, device, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.p = check_probability("p", p)

    def forward(self, x: Tensor) -> Tensor:
        return _apply_linear(x, self.weight, self.bias, self.p if self.training else 0.0)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, p={self.p}, bias={self.bias is not None}"


def run_linear(lin: Any, x: Tensor, p: float = 0.0) -> Tensor:
    """`lin(dropout(x, p))` for PyG's `Linear`, or for any module that has replaced one."""
    if is_plain(lin):
        return _apply_linear(x, lin.weight, lin.bias, p)
    _check_features(x, getattr(lin, "in_channels", -1))  # A wrapper or a lazy layer has none.
    if x.layout == torch.strided:
        return cast(Tensor, lin(apply_dropout(x, p)))
    if p:  # Every use that `lin` makes of x sees the same mask.
        x = x.to_sparse_coo().coalesce()
        values = apply_dropout(x.values(), p)
        x = torch.sparse_coo_tensor(x.indices(), values, x.shape, is_coalesced=True)
    with _SparseInputMode(x):
        return cast(Tensor, lin(x))


class _SparseInputMode(TorchFunctionMode):
    """Runs `linear` of a sparse `x` on the kernels, and gives any other operation a dense copy."""

    _METADATA = ("__get__", "size", "dim", "numel", "is_floating_point", "__len__")

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = x

    @cached_property
    def dense(self) -> Tensor:
        return self.x.to_dense()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and args and args[0] is self.x:
            return _apply_linear(*args, **kwargs)
        if getattr(func, "__name__", None) not in self._METADATA:
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: self.dense if tensor is self.x else tensor, (args, kwargs)
            )
        return func(*args, **kwargs)


def _check_features(x: Tensor, in_channels: int) -> None:
    if not isinstance(x, Tensor) or x.layout == torch.strided:
        check_signal("x", x, ("in_channels",))
    elif x.dim() != 2:
        raise ValueError(f"a sparse x must have shape [N, in_channels], not {list(x.shape)}")
    if in_channels >= 0:
        check_in_channels(x, in_channels)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, p: float = 0.0) -> Tensor:
    _check_features(x, weight.shape[1])
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device} but the layer is on {weight.device}; use .to()")
    return apply_dropout_linear(x, weight, bias, p)
