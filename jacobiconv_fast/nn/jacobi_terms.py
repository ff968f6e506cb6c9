"""What the Jacobi layers share: the basis, and the PCD scaling of its terms."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast.bases import Basis, Jacobi, check_basis
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.convention import create_default_convention
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.base import FilterLayer, WeightedMessages
from jacobiconv_fast.nn.filter_record import RecordedFilter, describe_basis


class JacobiTerms(WeightedMessages, RecordedFilter, FilterLayer):
    """Holds gamma_1 ⋯ gamma_k · P_k^(a,b)(Â), with their weights `beta` if they have any.

    `JacobiProp` describes the arguments.
    """

    beta: Tensor  # None in `JacobiSum`
    # The defaults of layers that were pickled without these attributes.
    normalization: str | None = "sym"
    init = "ones"

    def __init__(
        self,
        beta: Parameter | None,
        K: int,
        a: float,
        b: float,
        *,
        gamma_max: float = 1.0,
        pcd: bool = True,
        learn_ab: bool = False,
        basis: Basis | None = None,
        add_self_loops: bool = False,
        normalize: bool = True,
        normalization: str | None = "sym",
        flow: str = "source_to_target",
        init: str = "ones",
    ) -> None:
        super().__init__(aggr="add", flow=flow)
        create_default_convention(
            normalization
        )  # Refuses an unknown name now, not at the first call.
        if not normalize and normalization not in ("sym", None):
            raise ValueError(
                f"normalize=False contradicts normalization={normalization!r}; omit normalize"
            )
        if init not in ("ones", "identity"):
            raise ValueError(f'init must be "ones" or "identity", not {init!r}')
        if not 0 < gamma_max < math.inf:
            raise ValueError(f"gamma_max must be positive and finite, not {gamma_max}")
        if learn_ab and basis is not None:
            raise ValueError("learn_ab cannot be used with basis; give the basis Parameters")
        self.K = check_count("K", K, MAX_K)
        self.gamma_max = float(gamma_max)
        self.add_self_loops = add_self_loops
        self.normalize = normalize
        self.normalization = normalization
        self.init = init
        self.register_parameter("beta", beta)
        self.theta = Parameter(torch.empty(K), requires_grad=pcd)
        if learn_ab:
            basis = Jacobi(
                *(Parameter(torch.as_tensor(v).detach().to(self.theta, copy=True)) for v in (a, b))
            )
        self._basis = Jacobi(a, b) if basis is None else check_basis(basis, None)
        self._basis.table(self.K)  # Refuses a singular (a, b) now, not at the first call.
        self._first_values: dict[str, Tensor] = {}
        for name, tensor in self._basis.get_tensors().items():
            if isinstance(tensor, Parameter):
                self.register_parameter(name, tensor)
                self._first_values[name] = tensor.detach().clone()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.beta is not None:
            self.beta.fill_(1)
            if self.init == "identity":
                self.beta[1:] = 0
        self.theta.fill_(min(1 / self.gamma_max, 1))
        for name, value in self._first_values.items():
            getattr(self, name).copy_(value)

    @property
    def basis(self) -> Basis:
        """The basis, on the layer's current parameters."""
        basis = self._basis
        learnt = {name: getattr(self, name) for name in self._first_values}
        if all(getattr(basis, name) is value for name, value in learnt.items()):
            return basis
        return type(basis)(**{**basis.get_fields(), **learnt})

    def get_filter_settings(self) -> dict[str, Any]:
        normalization = self.normalization if self.normalize else None
        return {
            **describe_basis(self.basis),
            "gamma_max": self.gamma_max,
            "add_self_loops": bool(self.add_self_loops),
            "normalize": normalization is not None,
            "normalization": normalization,
            "flow": self.flow,
        }

    def get_record_error(self, record: dict[str, Any]) -> str | None:
        # What a record implies if it was written without these two settings.
        normalization = "sym" if record.get("normalize", True) else None
        implied = {"normalization": normalization, "flow": "source_to_target"}
        return super().get_record_error(implied | record)

    def get_convention(self, edge_index: Adjacency) -> Convention:
        normalization = self.normalization if self.normalize else None
        reverse = self.flow == "target_to_source"
        return create_default_convention(normalization, self.add_self_loops, reverse)
