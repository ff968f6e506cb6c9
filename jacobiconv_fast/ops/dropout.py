"""Dropout on a dense signal, and on the stored values of a matrix inside its product.

Signals are `[rows, G, C]`, and each of the G groups of channels has its own mask, chosen by
`keys[g]` (see `backends.masks`). Both operators are linear, so a derivative is the same call again.
The handle chooses the back end, and supplies the matrix of the product.
"""

from typing import Any

from torch import Tensor

from jacobiconv_fast.ops.dispatch import DispatchContext, Handle
from jacobiconv_fast.ops.filters import Grads, NeedsGrad
from jacobiconv_fast.ops.registration import Operator


def _differentiate_dropout(
    needs: NeedsGrad, grad: Tensor, x: None, keys: Tensor, p: float, handle: Handle
) -> Grads:
    return dropout(grad, keys, p, handle), None


def _multiply(
    x: Tensor,
    keys: Tensor,
    p: float,
    rows: int,
    cols: int,
    transposed: bool,
    context: DispatchContext,
) -> Tensor:
    matrix = context.matrix  # The mask of a symmetric one is not symmetric.
    return context.backend.multiply_with_dropout(matrix.T if transposed else matrix, x, keys, p)


def _differentiate_product(needs: NeedsGrad, grad: Tensor, x: None, *constants: Any) -> Grads:
    keys, p, rows, cols, transposed, handle = constants
    return dropped_product(grad, keys, p, cols, rows, not transposed, handle), None


dropout = Operator(
    "dropout(Tensor x, Tensor keys, float p, Tensor handle) -> Tensor",
    2,
    lambda x, keys, p, context: context.backend.apply_dropout(x, keys, p),
    lambda x, *_: x.new_empty(x.shape),
    _differentiate_dropout,
)
dropped_product = Operator(
    "dropped_product(Tensor x, Tensor keys, float p, SymInt rows, SymInt cols, bool transposed,"
    " Tensor handle) -> Tensor",
    2,
    _multiply,
    lambda x, keys, p, rows, *_: x.new_empty((rows, *x.shape[1:])),
    _differentiate_product,
)
