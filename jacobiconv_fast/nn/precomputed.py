"""Runs a Jacobi layer on terms that were computed once, so that its training needs no graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._utils.checks import check_in_channels, check_signal
from jacobiconv_fast.bases import pcd
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.jacobi_terms import JacobiTerms
from jacobiconv_fast.ops.linear import apply_dropout
from jacobiconv_fast.ops.term_storage import Destination, check_index, store_terms


class PrecomputedTerms:
    """The methods of `JacobiConv` that use P_k(Â) (x W + b) = (P_k(Â) x) W + (P_k(Â) 1) b."""

    lin: Any
    prop: Any
    input_dropout: float
    dropout: float
    training: bool

    def precompute_terms(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        index: Tensor | None = None,
        out: Destination | None = None,
    ) -> Any:
        """P_k(Â) [x, 1] at the nodes `index`, as `[len(index), K+1, in_channels + 1]`.

        The terms depend on no parameter, and have no gradient. `index` and `out` are those of
        `poly_stack`.
        """
        prop = self._get_fixed_prop()
        signal = x
        if isinstance(x, Tensor) and x.layout != torch.strided:
            x = x.detach().to_sparse_coo().coalesce()
            signal = torch.empty(*x.shape[:-1], 0, dtype=x.dtype, device=x.device)
        check_signal("x", signal)
        if (in_channels := getattr(self.lin, "in_channels", -1)) > 0:
            check_in_channels(x, in_channels)
        index = check_index(index, x.shape[-2], x.device)
        with torch.no_grad():
            operator = prop.get_operator(signal, edge_index, edge_weight)
            expansion = prop.basis.get_expansion(prop.K, x.device)
        return store_terms(operator, x, expansion, None, index, out, append_ones=True)

    def forward_terms(self, terms: Tensor | np.ndarray[Any, Any]) -> Tensor:
        """The layer's result at the nodes of `terms`, which are rows of `precompute_terms`.

        They may be a NumPy array, and are moved to the layer's device and dtype. In training, both
        dropouts apply to each term after propagation.
        """
        prop = self._get_fixed_prop()
        if isinstance(terms, np.ndarray):
            terms = torch.from_numpy(terms) if terms.flags.writeable else torch.tensor(terms)
        if not isinstance(terms, Tensor):
            raise TypeError(f"terms must be a tensor or a NumPy array, not {type(terms).__name__}")
        in_channels = getattr(self.lin, "in_channels", -1)
        width = in_channels + 1 if in_channels > 0 else "in_channels + 1"
        if (
            terms.dim() < 2
            or terms.shape[-2] != prop.K + 1
            or (in_channels > 0 and terms.shape[-1] != width)
        ):
            raise ValueError(
                f"terms must have shape [..., {prop.K + 1}, {width}], as precompute_terms gives"
                f" them, not {list(terms.shape)}"
            )
        terms = terms.to(prop.theta.device, prop.theta.dtype)
        features = apply_dropout(terms[..., :-1], self.input_dropout * self.training)
        hidden = apply_dropout(
            self._project_terms(features, terms[..., -1:]), self.dropout * self.training
        )
        if prop.beta is None:
            alpha = pcd.compute_scales(prop.theta, prop.gamma_max)
        else:
            alpha = pcd.scale_coefficients(prop.beta, prop.theta, prop.gamma_max)
        return (hidden * alpha.to(hidden.dtype)).sum(-2)

    def _project_terms(self, features: Tensor, ones: Tensor) -> Tensor:
        """P_k(Â) lin(x), from the terms of x and those of a channel of ones."""
        lin = self.lin
        if is_plain(lin):
            hidden = linear(features, lin.weight)
            return hidden if lin.bias is None else hidden.addcmul(ones, lin.bias)
        # A wrapped, hooked or lazy `lin` must be called, and its value at zero is its bias.
        result: Tensor = (
            lin(features) + (ones - 1) * lin(features.new_zeros(1, features.shape[-1]))[0]
        )
        return result

    def _get_fixed_prop(self) -> JacobiTerms:
        prop = self.prop
        if not isinstance(prop, JacobiTerms):
            raise TypeError(
                f"precomputed terms need the layer's own prop, not a {type(prop).__name__}"
            )
        if (count := prop.basis.count_channels()) != 1:
            raise ValueError(f"precomputed terms need one basis for all channels, not {count}")
        if learnt := [
            name for name, value in prop.basis.get_tensors().items() if value.requires_grad
        ]:
            raise ValueError(
                f"precomputed terms need a fixed basis, but its {learnt[0]} requires gradients;"
                " construct the layer without learn_ab, or call requires_grad_(False) on the"
                " basis's tensors"
            )
        return prop
