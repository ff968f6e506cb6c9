"""Polynomial bases in z, the eigenvalue of the normalised adjacency.

Every kernel runs one recurrence, given as a table with a row (s, t, u) for each step:

    P_0 = 1,    P_k = (s z + t) P_(k-1) - u P_(k-2).

A basis is such a table, and where that is not enough, a matrix that mixes the table's terms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast._utils.modes import (
    cache_constant,
    get_widest_dtype,
    is_readable,
    to_widest_dtype,
)
from jacobiconv_fast.bases.recurrence import iterate_terms, multiply_by_z

__all__ = [
    "Basis",
    "Bernstein",
    "Chebyshev",
    "FlippedJacobi",
    "Jacobi",
    "Legendre",
    "Monomial",
    "Recurrence",
]

_CPU = torch.device("cpu")


class Expansion(NamedTuple):
    """A basis as the kernels run it: term k is the sum over j of `change[k, j]` P_j."""

    # [K, 3], float64; gradients go through `change` alone. Or [K, 3, C] and differentiable, for a
    # basis in each channel, which `ops.channel_bases` runs.
    table: Tensor
    change: Tensor | None = None  # [K+1, K+1], float64; None stands for the identity


class Basis:
    """A family of polynomials. A subclass is a frozen dataclass that defines `table`."""

    __match_args__: ClassVar[tuple[str, ...]]  # the names of the fields, from `dataclass`

    def table(self, K: int) -> Tensor:
        """The float64 rows (s, t, u), as `[K, 3]`, or `[K, 3, C]` if channels differ."""
        raise NotImplementedError

    def count_channels(self) -> int:
        """How many channels have a basis of their own, or 1 if all share one."""
        return 1

    def select_channels(self, channels: slice) -> Self:
        """The basis of those channels."""
        return self

    def get_fields(self) -> dict[str, Any]:
        """The constructor's arguments. PyTorch 2.11 cannot compile `vars(self)`."""
        return {name: getattr(self, name) for name in type(self).__match_args__}

    def get_tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors, and so may change or require gradients."""
        return {
            name: value for name, value in self.get_fields().items() if isinstance(value, Tensor)
        }

    def get_expansion(self, K: int, device: torch.device) -> Expansion:
        """Terms 0 to K. A basis made of plain numbers is built once for each device."""
        return (
            self._expand(K, device) if self.get_tensors() else _get_fixed_expansion(self, K, device)
        )

    def evaluate(self, z: Tensor, K: int) -> Tensor:
        """Terms 0 to K at the points `z`, in float64: `[*z.shape, K+1]` or `[..., K+1, C]`."""
        table, change = self.get_expansion(check_count("K", K, MAX_K), z.device)
        z = to_widest_dtype(z)
        if table.dim() == 3:
            ones = z.new_ones(*z.shape, table.shape[2])
            return torch.stack(list(iterate_terms(ones, z[..., None].mul, table)), -2)
        values = torch.stack(list(iterate_terms(torch.ones_like(z), z.mul, table)), -1)
        return values if change is None else values @ change.T

    def _expand(self, K: int, device: torch.device) -> Expansion:
        # Inductor cannot capture CPU arithmetic in a GPU's graph, and PyTorch 2.11 miscompiles it.
        moved = {name: t.to(device) for name, t in self.get_tensors().items() if t.device != device}
        table = (type(self)(**{**self.get_fields(), **moved}) if moved else self).table(K)
        table = _move_table(table, device)
        if table.dim() == 3 or not any(
            needs_grad(tensor) for tensor in self.get_tensors().values()
        ):
            return Expansion(table)
        # Written in its own detached copy, the basis is the identity matrix with a gradient. The
        # copy must rise in degree at each step, or it spans too little to express that gradient.
        s, t, u = table.detach().unbind(1)
        fixed = torch.stack([s.where(s != 0, 1), t, u], 1)
        one = pad(fixed.new_ones(1), (0, K))
        return Expansion(
            fixed, torch.stack(list(iterate_terms(one, partial(multiply_by_z, fixed), table)))
        )


@cache_constant
def _get_fixed_expansion(basis: Basis, K: int, device: torch.device) -> Expansion:
    return basis._expand(K, device)


def _check_finite(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number or a tensor, not {value!r}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def _unify_counts(names: str, counts: list[int]) -> int:
    counts = [count for count in counts if count != 1]
    if any(count != counts[0] for count in counts):
        raise ValueError(f"{names} must have the same number of channels, not {counts}")
    return counts[0] if counts else 1


def _squeeze_shared(table: Tensor) -> Tensor:
    return table[..., 0] if table.shape[2] == 1 else table


def _to_float64(*fields: float | Sequence[float] | Tensor) -> list[Tensor]:
    """The fields as float64 tensors on the device of the first one that is a tensor."""
    device = next((field.device for field in fields if isinstance(field, Tensor)), _CPU)
    dtype = get_widest_dtype(device)
    return [torch.as_tensor(field, dtype=dtype, device=device) for field in fields]


def _move_table(table: Tensor, device: torch.device) -> Tensor:
    moved = table.to(get_widest_dtype(device)).to(device)
    if is_eager() and table.is_cpu and not moved.is_cpu:
        vars(moved)["host_copy"] = table.detach().clone()
    return moved


def get_host_table(table: Tensor) -> Tensor | None:
    """The values of an expansion's table, if they can be read without waiting for a device."""
    return table if table.is_cpu else vars(table).get("host_copy")


def _create_table(rows: list[list[Any]]) -> Tensor:
    if not rows:
        return torch.empty(0, 3, dtype=torch.float64, device=_CPU)
    return torch.tensor(rows, dtype=torch.float64, device=_CPU)


def _repeat_rows(K: int, first: list[float], rest: list[float]) -> Tensor:
    return _create_table([first, *[rest] * K][:K])


def _compute_first_step(a: Any, b: Any) -> list[Any]:
    return [(a + b + 2) / 2, (a - b) / 2, a - a]


def _compute_step(k: Any, a: Any, b: Any) -> list[Any]:
    """(s, t, u) for k from 2, in numbers or in tensors."""
    m, n = k + (a + b), 2 * k + (a + b)
    s = n * (n - 1) / (2 * k * m)
    t = (n - 1) * (a * a - b * b) / (2 * k * m * (n - 2))
    u = (k + a - 1) * (k + b - 1) * n / (k * m * (n - 2))
    return [s, t, u]


@dataclass(frozen=True)
class Jacobi(Basis):
    """P_k^(a,b), orthogonal under (1 - z)^a (1 + z)^b: the paper's equations 9 to 11.

    `a` and `b` are numbers, or tensors with one value or one for each channel.
    """

    a: float | Tensor = 1.0
    b: float | Tensor = 1.0

    def __post_init__(self) -> None:
        for name, value in (("a", self.a), ("b", self.b)):
            if not isinstance(value, Tensor):
                object.__setattr__(self, name, _check_finite(name, value))
            elif value.numel() != 1 and value.dim() != 1:
                raise ValueError(f"{name} must be one number or [C], not {list(value.shape)}")
        self.count_channels()

    def count_channels(self) -> int:
        return _unify_counts("a and b", [tensor.numel() for tensor in self.get_tensors().values()])

    def select_channels(self, channels: slice) -> Self:
        return replace(
            self, **{k: v[channels] for k, v in self.get_tensors().items() if v.numel() != 1}
        )

    def table(self, K: int) -> Tensor:
        if not self.get_tensors():
            # A compiler keeps this on the device. Tensor arithmetic would run in each call.
            return _create_table(self._list_steps(K)[:K])
        self._check_nonsingular(K)
        a, b = torch.broadcast_tensors(*(value.flatten() for value in _to_float64(self.a, self.b)))
        k = torch.arange(2, max(K, 1) + 1, dtype=a.dtype, device=a.device)[:, None]
        first = torch.stack(_compute_first_step(a, b))
        return _squeeze_shared(torch.cat([first[None], torch.stack(_compute_step(k, a, b), 1)])[:K])

    def _list_steps(self, K: int) -> list[list[float]]:
        """The first max(K, 1) rows of the table, for `a` and `b` that are numbers."""
        self._check_nonsingular(K)
        later = [_compute_step(k, self.a, self.b) for k in range(2, K + 1)]
        return [_compute_first_step(self.a, self.b), *later]

    def _check_nonsingular(self, K: int) -> None:
        if not all(is_readable(value) for value in self.get_tensors().values()):
            return
        first, second = (
            [
                _check_finite(name, v)
                for v in (value.flatten().tolist() if isinstance(value, Tensor) else [value])
            ]
            for name, value in (("a", self.a), ("b", self.b))
        )
        for channel in range(self.count_channels()):
            a, b = first[channel % len(first)], second[channel % len(second)]
            for k in range(2, K + 1 if a + b < -1 else 0):
                if min(abs(k + a + b), abs(2 * k + a + b - 2)) < 1e-12:
                    raise ValueError(
                        f"a = {a} and b = {b} make step {k} of the Jacobi recurrence divide by"
                        " zero; choose a + b > -2"
                    )


@dataclass(frozen=True)
class FlippedJacobi(Jacobi):
    """The recurrence of the paper's released code, which negates t from the second step on."""

    def table(self, K: int) -> Tensor:
        if not self.get_tensors():
            first, *later = self._list_steps(K)
            return _create_table([first, *([s, -t, u] for s, t, u in later)][:K])
        table = super().table(K)
        signs = _repeat_rows(K, [1, 1, 1], [1, -1, 1]).to(table)
        return table * (signs if table.dim() == 2 else signs[..., None])


@dataclass(frozen=True)
class Legendre(Basis):
    """The Jacobi polynomials with a = b = 0."""

    def table(self, K: int) -> Tensor:
        return Jacobi(0.0, 0.0).table(K)


@dataclass(frozen=True)
class Chebyshev(Basis):
    """T_k(z) = cos(k arccos z), or with `kind=2` U_k(z) = sin((k + 1) arccos z) / √(1 - z²)."""

    kind: int = 1

    def __post_init__(self) -> None:
        if self.kind not in (1, 2):
            raise ValueError(f"kind must be 1 or 2, not {self.kind!r}")

    def table(self, K: int) -> Tensor:
        return _repeat_rows(K, [self.kind, 0, 0], [2, 0, 1])


@dataclass(frozen=True)
class Monomial(Basis):
    """z^k."""

    def table(self, K: int) -> Tensor:
        return _repeat_rows(K, [1, 0, 0], [1, 0, 0])


@dataclass(frozen=True)
class Bernstein(Basis):
    """C(K, k) ((1 + z)/2)^(K - k) ((1 - z)/2)^k, run as a Chebyshev series in K products."""

    def table(self, K: int) -> Tensor:
        return Chebyshev().table(K)

    def _expand(self, K: int, device: torch.device) -> Expansion:
        table = _move_table(self.table(K), device)
        change = pad(table.new_ones(1, 1), (0, K))
        for _ in range(K):  # Pascal's rule raises the degree by one.
            shifted = multiply_by_z(table, change)
            change = (pad(change + shifted, (0, 0, 0, 1)) + pad(change - shifted, (0, 0, 1, 0))) / 2
        return Expansion(table, change)


@dataclass(frozen=True)
class ChebyshevInterpolation(Basis):
    """Term j is 1 at z_j = cos((j + 1/2) pi / (K + 1)), and 0 at the other K such points."""

    def table(self, K: int) -> Tensor:
        return Chebyshev().table(K)

    def _expand(self, K: int, device: torch.device) -> Expansion:
        table = _move_table(self.table(K), device)
        k = torch.arange(K + 1, dtype=table.dtype, device=device)
        # Whole periods are removed first, exactly, so that the error does not grow with K.
        phases = (torch.outer(k + 0.5, k) + (K + 1)) % (2 * (K + 1)) - (K + 1)
        node_values = (phases * (math.pi / (K + 1))).cos()  # T_k(z_j)
        return Expansion(table, node_values * (1 + k.sign()) / (K + 1))


@dataclass(frozen=True)
class Recurrence(Basis):
    """P_k = (s[k-1] z + t[k-1]) P_(k-1) - u[k-1] P_(k-2), for any K up to the length of `s`."""

    s: Sequence[float] | Tensor
    t: Sequence[float] | Tensor
    u: Sequence[float] | Tensor

    def __post_init__(self) -> None:
        for name, values in (("s", self.s), ("t", self.t), ("u", self.u)):
            if not isinstance(values, Tensor):
                object.__setattr__(
                    self, name, tuple(_check_finite(name, value) for value in values)
                )
            elif values.dim() not in (1, 2):
                raise ValueError(f"{name} must have shape [K] or [K, C], not {list(values.shape)}")
        if not len(self.s) == len(self.t) == len(self.u):
            lengths = f"{len(self.s)}, {len(self.t)} and {len(self.u)}"
            raise ValueError(f"s, t and u must have one length, not {lengths}")
        self.count_channels()

    def count_channels(self) -> int:
        counts = [tensor.shape[1] for tensor in self.get_tensors().values() if tensor.dim() == 2]
        return _unify_counts("s, t and u", counts)

    def select_channels(self, channels: slice) -> Self:
        wide = {k: v for k, v in self.get_tensors().items() if v.dim() == 2 and v.shape[1] != 1}
        return replace(self, **{name: values[:, channels] for name, values in wide.items()})

    def table(self, K: int) -> Tensor:
        if len(self.s) < K:
            raise ValueError(f"K = {K} needs {K} values in s, t and u, which have {len(self.s)}")
        if not self.get_tensors():
            return _create_table([[self.s[k], self.t[k], self.u[k]] for k in range(K)])
        fields = (v if v.dim() == 2 else v[:, None] for v in _to_float64(self.s, self.t, self.u))
        return _squeeze_shared(torch.stack(torch.broadcast_tensors(*fields), 1)[:K])


def check_basis(basis: Basis, channels: int | None = 1) -> Basis:
    """`basis`, if it is one, for all channels or for each of `channels`. None allows any number."""
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must be an instance such as bases.Jacobi(1, 1), not {basis!r}")
    if channels is not None and (count := basis.count_channels()) != 1 and count != channels:
        raise ValueError(f"basis has parameters for {count} channels, where {channels} are needed")
    return basis
