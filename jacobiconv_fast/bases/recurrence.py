"""The recurrence P_k = (s z + t) P_(k-1) - u P_(k-2) in tensor operations, for rows (s, t, u)."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

type MatmulFn = Callable[[Tensor], Tensor]  # y ↦ Â y, or any other linear map


def iterate_terms(x: Tensor, matmul_fn: MatmulFn, table: Tensor) -> Iterator[Tensor]:
    """P_0 x, ..., P_K x by the paper's equations 13 and 14."""
    previous, term = torch.zeros_like(x), x
    yield term
    for s, t, u in table:
        previous, term = term, s * matmul_fn(term) + t * term - u * previous
        yield term


def sum_series(xs: Sequence[Tensor], matmul_fn: MatmulFn, table: Tensor) -> Tensor:
    """P_0 xs[0] + ... + P_K xs[K] in K products, by Clenshaw's recurrence."""
    total, scaled_previous = xs[-1], torch.zeros_like(xs[-1])
    for k in reversed(range(len(table))):
        s, t, u = table[k]
        total, scaled_previous = (
            xs[k] + s * matmul_fn(total) + t * total - scaled_previous,
            u * total,
        )
    return total


def multiply_by_z(table: Tensor, polynomials: Tensor) -> Tensor:
    """Multiply by z polynomials of degree under K, given by their coefficients in `table`."""
    s, t, u = table.unbind(1)
    quotient = polynomials[..., :-1] / s  # z P_k = (P_(k+1) - t P_k + u P_(k-1)) / s
    return pad(quotient, (1, 0)) - pad(quotient * t, (0, 1)) + pad((quotient * u)[..., 1:], (0, 2))
