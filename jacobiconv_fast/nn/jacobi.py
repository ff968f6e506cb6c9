"""JacobiConv (Wang and Zhang, 2022)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch_geometric.nn import Linear, MessagePassing

from jacobiconv_fast._compat.modules import GenericMessagePassing
from jacobiconv_fast._utils.checks import (
    check_channel_count,
    check_probability,
    check_signal,
    check_steps,
)
from jacobiconv_fast._utils.limits import MAX_K, MAX_NODES, check_count
from jacobiconv_fast.bases import Basis, FlippedJacobi, check_basis, pcd
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.base import to_adjacency_eigenvalues
from jacobiconv_fast.nn.dropout_linear import run_linear
from jacobiconv_fast.nn.jacobi_terms import JacobiTerms
from jacobiconv_fast.nn.precomputed import PrecomputedTerms
from jacobiconv_fast.ops.learnt_basis import filter_with_basis
from jacobiconv_fast.ops.linear import apply_dropout
from jacobiconv_fast.ops.plans import FilterSpec


class JacobiProp(JacobiTerms):
    """z = Σ_k beta_k · gamma_1 ⋯ gamma_k · P_k^(a,b)(Â) x, with gamma = gamma_max · tanh(theta).

    `x` and the result are `[..., N, channels]`. `beta` is `[K+1, channels]` and `theta` is `[K]`.

    Args:
        channels: the width of `x`. Each channel has its own filter.
        K: the degree, which is the number of products with Â.
        a: the exponent of 1 - z in the basis's weight function, as a number or `[channels]`.
        b: the exponent of 1 + z, likewise.
        gamma_max: the bound on each gamma, which is the paper's γ′.
        pcd: learn `theta`. Otherwise it stays at its first value.
        shared_filter: one filter for all channels, so `beta` is `[K+1, 1]`.
        learn_ab: make `a` and `b` parameters.
        basis: use this in place of `Jacobi(a, b)`. Its `Parameter`s join the layer's.
        add_self_loops: give a loop of weight 1 to each node that has none.
        normalize: False is the same as `normalization=None`.
        normalization: as in `Graph`. With None, use A as given, or any `Graph`.
        flow: with `"target_to_source"`, messages flow from row 1 of `edge_index` to row 0.
        init: `beta` starts at `"ones"`, or with `"identity"` at (1, 0, …, 0).
    """

    def __init__(
        self,
        channels: int,
        K: int = 10,
        a: float = 1.0,
        b: float = 1.0,
        *,
        gamma_max: float = 1.0,
        pcd: bool = True,
        shared_filter: bool = False,
        learn_ab: bool = False,
        basis: Basis | None = None,
        add_self_loops: bool = False,
        normalize: bool = True,
        normalization: str | None = "sym",
        flow: str = "source_to_target",
        init: str = "ones",
    ) -> None:
        channels = check_count("channels", channels, MAX_NODES)
        super().__init__(
            Parameter(
                torch.empty(check_count("K", K, MAX_K) + 1, 1 if shared_filter else channels)
            ),
            K,
            a,
            b,
            gamma_max=gamma_max,
            pcd=pcd,
            learn_ab=learn_ab,
            basis=basis,
            add_self_loops=add_self_loops,
            normalize=normalize,
            normalization=normalization,
            flow=flow,
            init=init,
        )
        self.channels = channels
        check_basis(self._basis, channels)

    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        *,
        channels: slice | None = None,
    ) -> Tensor:
        """With `channels`, x holds only those of the layer's channels."""
        key = None
        if channels is None:
            convention = self.normalize, self.normalization, self.add_self_loops, self.flow
            key = type(self), self._basis, self.K, self.gamma_max, self.channels, convention
            get_parameter = self.get_registries()[0].get
            z = self.run_cached_plan(
                edge_index, edge_weight, key, x, get_parameter("beta"), get_parameter("theta")
            )
            if z is not None:
                return z
        operator, beta = self.get_operator(x, edge_index, edge_weight), self.beta
        if channels is None:
            self.check_channels(x.shape[-1])
        else:
            beta = beta.expand(-1, self.channels)[:, channels]
        beta = check_steps("beta", beta, x, self.K + 1)
        theta = check_steps("theta", self.theta, x, self.K)
        if (basis := self.basis).get_tensors():
            basis = basis if channels is None else basis.select_channels(channels)
            return filter_with_basis(operator, x, basis, beta, theta, self.gamma_max)
        spec = FilterSpec(basis.get_expansion(self.K, x.device), self.gamma_max)
        return operator.filter(x, spec, beta, theta, key=key)

    def check_channels(self, count: int) -> None:
        check_channel_count(count, self.channels)

    def frequency_response(self, lam: Tensor) -> Tensor:
        """Each channel's gain at the Laplacian's eigenvalues `lam`, as `[len(lam), channels]`."""
        z = to_adjacency_eigenvalues(lam, self.beta.device)
        alpha = pcd.scale_coefficients(self.beta, self.theta, self.gamma_max)
        gains = (
            self.basis.evaluate(z, self.K).reshape(
                *z.shape, self.K + 1, self.basis.count_channels()
            )
            * alpha
        ).sum(-2)
        return gains.expand(*z.shape, self.channels).to(self.beta.dtype).contiguous()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, K={self.K}, basis={self.basis})"


class JacobiConv(GenericMessagePassing, PrecomputedTerms):
    """z = Σ_k beta_k · gamma_1 ⋯ gamma_k · P_k^(a,b)(Â) (x W + bias): the paper's equation 12.

    It runs input dropout, `lin`, dropout, then `prop`, a `JacobiProp`. `x` is a dense
    `[..., N, in_channels]` or a sparse `[N, in_channels]`. The result is `[..., N, out_channels]`.

    It is a `MessagePassing` so that `to_hetero` copies it for each edge type. The messages, and so
    any hooks on them, belong to `prop`.

    Args:
        in_channels: the width of `x`, or -1 to take it from the first call.
        out_channels: the width of the result. Each output has its own filter.
        K: the degree of the filter.
        a: the first parameter of the Jacobi basis, as in `JacobiProp`.
        b: the second.
        input_dropout: the probability of dropping an entry of `x` in training.
        dropout: the same for the output of `lin`.
        bias: whether `lin` has a bias, which is filtered too.
        **kwargs: the other arguments of `JacobiProp`.
    """

    __repr__ = torch.nn.Module.__repr__

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int = 10,
        a: float = 1.0,
        b: float = 1.0,
        *,
        input_dropout: float = 0.0,
        dropout: float = 0.0,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr=None, flow=kwargs.get("flow", "source_to_target"))
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.input_dropout = check_probability("input_dropout", input_dropout)
        self.dropout = check_probability("dropout", dropout)
        self.lin, self.prop = self._create_children(bias, K, a, b, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "flow" not in state:  # Format 1 holds a plain `Module`.
            MessagePassing.__init__(self, aggr=None)
            state = vars(self) | state
        super().__setstate__(state)

    def _create_children(
        self, bias: bool, K: int, a: float, b: float, **kwargs: Any
    ) -> tuple[Linear, Any]:
        lin = Linear(self.in_channels, self.out_channels, bias=bias)
        return lin, JacobiProp(self.out_channels, K, a, b, **kwargs)

    @staticmethod
    def from_original(
        state_dict: Mapping[str, Tensor], a: float, b: float, gamma_max: float, **kwargs: Any
    ) -> "JacobiConv":
        """The model in a checkpoint of the paper's released code, on that code's `FlippedJacobi`.

        `a`, `b` and `gamma_max` (its `alpha`) are not in the checkpoint. Other keywords, such as
        the dropout rates, go to the constructor.
        """

        def read(key: str, dims: int) -> Tensor:
            if key not in state_dict or state_dict[key].dim() != dims:
                raise ValueError(
                    f"state_dict has no {dims}-dimensional {key!r}; pass the state_dict() of the"
                    " released code's whole node classifier"
                )
            return state_dict[key]

        weight, beta = read("emb.modlist.2.weight", 2), read("comb.comb_weight", 3)[0]
        (out_channels, in_channels), K = weight.shape, beta.shape[0] - 1
        theta = torch.stack([read(f"conv.alphas.{k}", 0) for k in range(K + 1)])[:K]
        kwargs.update(gamma_max=gamma_max, shared_filter=beta.shape[1] != out_channels)
        conv = JacobiConv(in_channels, out_channels, K, basis=FlippedJacobi(a, b), **kwargs)
        conv.to(weight.device, weight.dtype)
        conv.lin.load_state_dict({"weight": weight, "bias": read("emb.modlist.2.bias", 1)})
        conv.prop.load_state_dict({"beta": beta, "theta": theta})
        return conv

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        self.prop.reset_parameters()

    def prepare(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        optimize: bool = False,
    ) -> Graph:
        """The `Graph` that this layer needs, to pass in place of `edge_index`."""
        graph: Graph = self.prop.prepare(edge_index, edge_weight, num_nodes, optimize)
        return graph

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if not isinstance(x, Tensor) or x.layout == torch.strided:
            check_signal("x", x)
        x = run_linear(self.lin, x, self.input_dropout if self.training else 0.0)
        x = apply_dropout(x, self.dropout) if self.training else x
        z: Tensor = self.prop(x, edge_index, edge_weight)
        return z

    def frequency_response(self, lam: Tensor) -> Tensor:
        """Each output's gain at the Laplacian's eigenvalues `lam`: `[len(lam), out_channels]`."""
        gains: Tensor = self.prop.frequency_response(lam)
        return gains
