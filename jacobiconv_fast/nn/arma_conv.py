"""The replacement for PyG's `ARMAConv`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from jacobiconv_fast._compat.modules import has_call_hooks
from jacobiconv_fast._utils.checks import check_in_channels
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list
from jacobiconv_fast.nn.dense import apply_affine, apply_linear, propagates_first
from jacobiconv_fast.nn.drop_in import DropIn
from jacobiconv_fast.ops.block_linear import accumulate, apply_block_linear
from jacobiconv_fast.ops.linear_operator import LinearOperator


class ARMAConv(DropIn, pyg.ARMAConv):  # type: ignore[misc]
    """PyG's `ARMAConv`: the mean over stacks of h ← act(Â h W_t + dropout(x) V_t + b_t)."""

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, True, False)

    def needs_pyg_path(self, x: Any, edge_index: Adjacency) -> bool:
        # PyG propagates `[..., num_stacks, N, C]`. It rejects a `torch.sparse` matrix for that.
        return (
            super().needs_pyg_path(x, edge_index)
            or self.node_dim != -2
            or self.num_layers < 1
            or (isinstance(edge_index, Tensor) and not is_edge_list(edge_index))
        )

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        operator = self.get_operator(x, edge_index, edge_weight)
        check_in_channels(x, self.init_weight.shape[1])
        p = self.dropout if self.training else 0.0
        out, roots = self._run_first_layer(operator, x, p)
        for t in range(1, self.num_layers):
            if out.shape[-2] != x.shape[-2]:
                raise ValueError(f"x has {x.shape[-2]} rows but act returned {out.shape[-2]}")
            weight = self.weight[0 if self.shared_weights else t - 1].mT
            hidden = operator.multiply(out.to(x.dtype))
            out = self._apply_layer(hidden, weight, roots[t % len(roots)])
        stack_count = self.weight.shape[1]
        if stack_count == 1:  # `act` may have saved `out`, which the caller may overwrite.
            return out.clone()
        return torch.unflatten(out, -1, (stack_count, -1)).mean(-2)

    def _run_first_layer(
        self, operator: LinearOperator, x: Tensor, p: float
    ) -> tuple[Tensor, list[Tensor]]:
        """Layer 0, and dropout(x, p) V_t + b_t for each layer t or, if they are equal, for one.

        Each is `[..., N, num_stacks * out_channels]`. Â is applied on the narrower side of W_0.
        """
        root_count = 1 if self.shared_weights and not p else self.num_layers
        weight, stored_count = _join_stacks(self.init_weight), self.root_weight.shape[0]
        root_weights = _split_layers(_join_stacks(self.root_weight), stored_count, root_count)
        bias = None if self.bias is None else self.bias.flatten()
        biases = _split_layers(bias, stored_count, root_count)
        is_propagated_first = propagates_first(x, *weight.shape)
        if not (is_propagated_first or p or x.requires_grad):  # One product reads x once.
            products = apply_linear(x, torch.cat([weight, *root_weights]))
            hidden, *parts = products.split([len(weight)] * (1 + root_count), -1)
            roots = [r if b is None else r + b for r, b in zip(parts, biases, strict=True)]
        else:
            roots = [
                apply_linear(x, root_weight, bias, p, apply_affine)
                for root_weight, bias in zip(root_weights, biases, strict=True)
            ]
            if is_propagated_first:
                return self._apply_layer(operator.multiply(x), weight, roots[0]), roots
            hidden = apply_linear(x, weight)
        return self._activate(accumulate(operator.multiply(hidden.to(x.dtype)), roots[0])), roots

    def _apply_layer(self, propagated: Tensor, weight: Tensor, root: Tensor) -> Tensor:
        """act(propagated weightᵀ + root), in at least the dtype of `propagated`."""
        if self._has_plain_relu() and propagated.is_cpu and not torch.is_autocast_enabled("cpu"):
            return apply_block_linear(propagated, weight, addend=root, rectify=True)
        return self._activate(apply_affine(propagated, weight, None, propagated.dtype) + root)

    def _activate(self, hidden: Tensor) -> Tensor:
        """`act` of `[..., N, num_stacks * C]`, which it gets as PyG's `[..., num_stacks, N, C]`."""
        if self.act is None or self._has_plain_relu():
            return hidden if self.act is None else hidden.relu_()
        stacks = torch.unflatten(hidden, -1, self.weight.shape[1:3]).transpose(-2, -3)
        out: Tensor = self.act(stacks.contiguous())
        return out.transpose(-2, -3).flatten(-2)

    def _has_plain_relu(self) -> bool:
        return type(self.act) is torch.nn.ReLU and not has_call_hooks(self.act)


def _join_stacks(weight: Tensor) -> Tensor:
    """`[..., F, C]` as `[-1, F]`, so that one product serves every stack."""
    return weight.mT.flatten(0, -2)


def _split_layers(rows: Any, stored_count: int, count: int) -> Sequence[Any]:
    """`count` equal parts of `rows`, or as many repeats if it stores one layer or is None."""
    return [rows] * count if rows is None or stored_count == 1 else rows.chunk(stored_count)
