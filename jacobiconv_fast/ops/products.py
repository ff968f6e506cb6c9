"""One sparse product whose values may be learnt, and the SDDMM that is its derivative.

The handle supplies the pattern, which may be rectangular. `values` has one number for each entry
of the convention (see `graph.convention`); None keeps the handle's own.
"""

from torch import Tensor

from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.graph import Matrix
from jacobiconv_fast.ops.dispatch import DispatchContext, Handle
from jacobiconv_fast.ops.filters import Grads, NeedsGrad
from jacobiconv_fast.ops.registration import Operator


def _multiply(
    x: Tensor,
    values: Tensor | None,
    rows: int,
    cols: int,
    transposed: bool,
    context: DispatchContext,
) -> Tensor:
    if values is None:
        return context.launch(transposed, PRODUCT, x)[0]
    pattern = context.get_pattern(transposed)
    matrix = Matrix(pattern, pattern.select_stored(values.detach()))
    return context.backend.launch(matrix, LaunchParams(PRODUCT, x))[0]


def _differentiate_product(
    needs: NeedsGrad,
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    rows: int,
    cols: int,
    transposed: bool,
    handle: Handle,
) -> Grads:
    return (
        product(grad, values, cols, rows, not transposed, handle) if needs[0] else None,
        sampled(grad, x, rows, values.shape[0], transposed, handle) if needs[1] else None,
    )


def _compute_sddmm(
    left: Tensor, right: Tensor, rows: int, entries: int, transposed: bool, context: DispatchContext
) -> Tensor:
    pattern = context.get_pattern(transposed)
    dots = context.backend.compute_sddmm(pattern, left, right)
    if pattern.origin is None:
        return dots
    return dots.new_zeros(entries).index_copy_(0, pattern.origin.long(), dots)


def _differentiate_sddmm(
    needs: NeedsGrad,
    grad: Tensor,
    left: Tensor,
    right: Tensor,
    rows: int,
    entries: int,
    transposed: bool,
    handle: Handle,
) -> Grads:
    cols = right.shape[-2]
    return (
        product(right, grad, rows, cols, transposed, handle) if needs[0] else None,
        product(left, grad, cols, rows, not transposed, handle) if needs[1] else None,
    )


product = Operator(
    "product(Tensor x, Tensor? values, SymInt rows, SymInt cols, bool transposed, Tensor handle)"
    " -> Tensor",
    2,
    _multiply,
    lambda x, values, rows, *_: x.new_empty((*x.shape[:-2], rows, x.shape[-1])),
    _differentiate_product,
    is_batched=True,
)
sampled = Operator(
    "sampled(Tensor left, Tensor right, SymInt rows, SymInt entries, bool transposed,"
    " Tensor handle) -> Tensor",
    2,
    _compute_sddmm,
    lambda left, right, rows, entries, *_: left.new_empty(entries),
    _differentiate_sddmm,
)


def multiply_entries(
    rows: Tensor, cols: Tensor, values: Tensor, row_count: int, x: Tensor
) -> Tensor:
    """The product of a COO matrix with `x`, in operations that every device and ONNX have."""
    messages = x.index_select(-2, cols) * values.to(x.dtype)[:, None]
    zeros = x.new_zeros((*x.shape[:-2], row_count, x.shape[-1]))
    return zeros.scatter_add(-2, rows.long()[:, None].expand_as(messages), messages)
