"""A linear map whose input may be updated in place before the backward pass.

PyG's `SGConv` and `SSGConv` apply `lin` to a new tensor, so their callers may overwrite x. The
drop-ins apply the weights to x itself, and the weights' gradient then needs a copy of it,
unless the kernel for sparse features has kept their entries.
"""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.weak import WeakIdKeyDictionary

from jacobiconv_fast._compat.tensors import get_version
from jacobiconv_fast._compat.tracing import needs_grad
from jacobiconv_fast._utils.modes import is_readable
from jacobiconv_fast.nn.dense import apply_linear

# A copy of wide features costs more than the product, so one serves until they are updated.
_snapshots: MutableMapping[Tensor, tuple[int, Tensor]] = WeakIdKeyDictionary()
_MIN_SHARED_BYTES = 2**18


class _SnapshotLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        version, snapshot = _snapshots.get(x, (None, x))
        if version != get_version(x) or (snapshot.shape, snapshot.dtype) != (x.shape, x.dtype):
            version, snapshot = _snapshots[x] = get_version(x), x.clone()
        ctx.x, ctx.version = x, version
        ctx.save_for_backward(snapshot)
        return linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        # x itself is preferred, since a write through NumPy does not renew the snapshot.
        (snapshot,) = ctx.saved_tensors
        x = ctx.x if get_version(ctx.x) == ctx.version else snapshot
        return None, grad.flatten(0, -2).T @ x.flatten(0, -2).to(grad.dtype)


def apply_weight(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, with a backward pass that in-place updates of `x` do not affect."""
    if not needs_grad(weight):
        return apply_linear(x, weight)
    if not is_readable(x):
        return apply_linear(x.clone(), weight)
    return apply_linear(x, weight, dense_linear=_multiply_snapshot)


def _multiply_snapshot(x: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
    if x.requires_grad or x.is_inference() or x.nbytes < _MIN_SHARED_BYTES:
        return linear(x.clone(), weight)
    out: Tensor = _SnapshotLinear.apply(x, weight)
    return out
