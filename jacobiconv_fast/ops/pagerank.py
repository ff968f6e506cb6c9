"""APPNP's recurrence z ← (1 - alpha) Â_k z + alpha x, with dropout on the entries of each Â_k.

`keys[k]` selects the mask of step k (see `backends.masks`), which all channels and batches share.
The operator is linear in x, so its derivative is its adjoint.
"""

from typing import Any

from torch import Tensor

from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.filters import Grads, NeedsGrad
from jacobiconv_fast.ops.registration import Operator


def _run_pagerank(
    x: Tensor, keys: Tensor, p: float, alpha: float, is_adjoint: bool, context: DispatchContext
) -> Tensor:
    if not (x.numel() and keys.numel()):
        return x.new_empty(x.shape).copy_(x)
    run = context.backend.run_dropped_pagerank
    if x.dim() == 2 and x.itemsize > 2:
        return run(context.matrix, x, keys, p, alpha, is_adjoint)
    by_node = x.movedim(-2, 0).to(get_compute_dtype(x))
    z = run(context.matrix, by_node.flatten(1), keys, p, alpha, is_adjoint)
    return x.new_empty(x.shape).copy_(z.view(by_node.shape).movedim(0, -2))


def _differentiate_pagerank(needs: NeedsGrad, grad: Tensor, x: None, *constants: Any) -> Grads:
    keys, p, alpha, is_adjoint, handle = constants
    return dropped_pagerank(grad, keys, p, alpha, not is_adjoint, handle), None


dropped_pagerank = Operator(
    "dropped_pagerank(Tensor x, Tensor keys, float p, float alpha, bool is_adjoint, Tensor handle)"
    " -> Tensor",
    2,
    _run_pagerank,
    lambda x, *_: x.new_empty(x.shape),
    _differentiate_pagerank,
    is_batched=True,
)
