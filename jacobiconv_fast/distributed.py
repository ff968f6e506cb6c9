"""Filters across the processes of a `torch.distributed` group.

Channels are independent. So each rank holds the whole graph, trades its rows of all channels for
all rows of a few, filters those with no communication, and trades back: two collectives for any K.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jacobiconv_fast import nn
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast.graph.inputs import Adjacency

__all__ = ["Sharded"]

_CHANNELWISE = (nn.JacobiProp, nn.APPNP, nn.LGConv, nn.GPRProp, nn.BernProp, nn.ChebIIProp)


class _Exchange(torch.autograd.Function):
    """An all-to-all of flat tensors. Its adjoint sends everything back."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.way_back), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def _even_shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _own(shares: list[int], rank: int) -> slice:
    return slice(sum(shares[:rank]), sum(shares[: rank + 1]))


class Sharded(torch.nn.Module):
    """Runs `layer` on a signal whose rows are shared out among the ranks, in order.

    Each rank passes its own `rows` of x with the whole graph, and gets its own rows of the result.
    Its parameters get its share of their gradients, so sum those over the ranks, or let
    `DistributedDataParallel` average them.

    Args:
        layer: one that keeps channels apart. For a `JacobiConv`, wrap its `prop`.
        num_nodes: all the nodes, to be shared evenly, or the number on each rank.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        num_nodes: int | Sequence[int],
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, _CHANNELWISE):
            names = ", ".join(kind.__name__ for kind in _CHANNELWISE)
            raise TypeError(
                f"layer must keep channels apart, as {names} do, and {type(layer).__name__} does"
                " not; for a JacobiConv use conv.prop = Sharded(conv.prop, num_nodes)"
            )
        self.layer, self.group, self.rank = layer, group, dist.get_rank(group)
        ranks = dist.get_world_size(group)
        self.shares = (
            list(num_nodes) if isinstance(num_nodes, Sequence) else _even_shares(num_nodes, ranks)
        )
        if len(self.shares) != ranks or min(self.shares) < 0:
            raise ValueError(
                f"num_nodes must be a count, or one for each of {ranks} ranks, not {num_nodes}"
            )
        self.rows = _own(self.shares, self.rank)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        check_signal("x", x)
        *batch, rows, channels = x.shape
        if rows != self.shares[self.rank]:
            raise ValueError(
                f"x has {rows} rows, but rank {self.rank} holds {self.shares[self.rank]};"
                " pass x[..., sharded.rows, :]"
            )
        widths = _even_shares(channels, len(self.shares))
        by_rows = [rows * math.prod(batch) * width for width in widths]
        by_channels = [share * math.prod(batch) * widths[self.rank] for share in self.shares]
        own = {}
        if isinstance(self.layer, nn.JacobiProp):
            self.layer.check_channels(channels)
            own["channels"] = _own(widths, self.rank)

        # With nodes first, the pieces that arrive in rank order are already one matrix.
        flat = torch.cat([part.flatten() for part in x.movedim(-2, 0).split(widths, -1)])
        flat = _exchange(flat, by_rows, by_channels, self.group)
        columns = flat.view(sum(self.shares), *batch, widths[self.rank]).movedim(0, -2)
        flat = self.layer(columns, edge_index, edge_weight, **own).movedim(-2, 0).flatten()
        pieces = _exchange(flat, by_channels, by_rows, self.group).split(by_rows)
        parts = [
            piece.view(rows, *batch, width) for piece, width in zip(pieces, widths, strict=True)
        ]
        return torch.cat(parts, -1).movedim(0, -2)
