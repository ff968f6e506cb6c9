"""dropout(X) @ weight for a dense X, a block of rows at a time, so that X is never copied whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.dropout import dropout

_BLOCK_ELEMENTS = 2**20  # It decides the masks, so it must not depend on the device.
_KEY_STEP = 0x9E3779B97F4A7C15  # 2^64 / the golden ratio; gives each block its own key


class DenseDroppedProduct(torch.autograd.Function):
    """`weight` is `[F, seeds, C]`, with a key for each seed. Backward recomputes the masks."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, x: Tensor, keys: Tensor, p: float, context: DispatchContext
    ) -> Tensor:
        ctx.arguments = x, keys, p, context
        # Transposed, because the CPU's matrix product is slower when its result is narrow.
        weights = weight.permute(1, 2, 0).contiguous()
        out = weight.new_empty(len(x), *weight.shape[1:])
        for rows, seed, block in _drop_blocks(*ctx.arguments):
            out[rows, seed] = (weights[seed] @ block.T).T
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override, unused-ignore]
        total = grad.new_zeros(*grad.shape[1:], ctx.arguments[0].shape[1])
        for rows, seed, block in _drop_blocks(*ctx.arguments):
            total[seed].addmm_(grad[rows, seed].T, block)
        return total.permute(2, 0, 1).contiguous(), None, None, None, None


def _drop_blocks(
    x: Tensor, keys: Tensor, p: float, context: DispatchContext
) -> Iterator[tuple[slice, int, Tensor]]:
    row_count = max(_BLOCK_ELEMENTS // x.shape[1], 1)
    for index, start in enumerate(range(0, len(x), row_count)):
        rows = slice(start, start + row_count)
        for seed, key in enumerate((keys ^ (index * _KEY_STEP % 2**63)).split(1)):
            yield rows, seed, dropout(x[rows, None], key, p, context)[:, 0]
