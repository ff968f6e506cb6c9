"""What a back end provides. Arguments arrive checked, and autograd is handled above."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from jacobiconv_fast._compat.tracing import disable_transforms
from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.backends import masks
from jacobiconv_fast.graph import Matrix, SparsityPattern

_SDDMM_CHUNK = 2**25  # elements of each temporary in `Backend.compute_sddmm`


class LaunchParams(NamedTuple):
    """One launch of P_k = (s A + t) P_(k-1) - u P_(k-2), which `JcCall` describes to a kernel.

    FILTER is the sum over k of coefficients[k] g_k P_k(A) x. FILTER_BACKWARD gives its gradients,
    with A already transposed. STACK is the terms g_k P_k(A) x, as `[..., N, K+1, C]`. SUM is the
    sum over k of g_k P_k(A) x[..., k, :]. PRODUCT is A x, where A may be rectangular.
    """

    kind: int
    x: Tensor  # [..., N, C], with any strides, and possibly empty; or the result's gradient
    table: Any = None  # [K, 3], float64, contiguous: the rows (s, t, u)
    coefficients: Any = None  # [K+1], [K+1, 1] or [K+1, C], of any floating dtype
    gamma: Tensor | None = None  # likewise, with K rows
    gamma_max: float | None = None  # see `bases.pcd`
    saved: Any = None  # the filter's input, for FILTER_BACKWARD
    change: Tensor | None = None  # `Expansion.change`, if `NativeBackend.fuses_basis_change`
    rectify: bool = False  # ReLU precedes the change of basis
    masks: "masks.Masks | None" = None  # for DROPPED_PRODUCT


# A signal in the dtype of x, then the gradients of `coefficients` and `gamma`, or None. All are new
# and contiguous, and a gradient has the shape and dtype of what it belongs to.
type Outputs = tuple[Tensor, Any, Any]


class Projection(NamedTuple):
    """What may follow each step of an iteration: a clamp, and a reset of the fixed elements."""

    low: float = -math.inf
    high: float = math.inf
    is_fixed: Tensor | None = None  # boolean, and broadcast to the signal
    fixed_values: Any = None

    def __call__(self, z: Tensor) -> Tensor:
        if self.low > -math.inf or self.high < math.inf:
            z = z.clamp(self.low, self.high)
        return z if self.is_fixed is None else self.fixed_values.to(z.dtype).where(self.is_fixed, z)


class FeatureEntries(ABC):
    """The entries of X = dropout(x) that are not zero, for a constant `[N, F]` matrix x."""

    shape: tuple[int, int]
    dtype: torch.dtype

    @abstractmethod
    def multiply(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """X weightᵀ + bias, for a `[C, F]` weight in the dtype of x."""

    @abstractmethod
    def multiply_transposed(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the weight and of the bias."""

    def to_dense(self) -> Tensor:
        with disable_transforms():
            return self.multiply(torch.eye(self.shape[1], dtype=self.dtype, device="cpu"), None)


class Backend(ABC):
    name: str
    is_capturable = True  # in a CUDA graph
    expands_bases = runs_lanczos = False  # whether it has the two optional kernels

    @abstractmethod
    def get_unavailable_reason(self, device: torch.device) -> str | None:
        """Why this back end cannot serve `device`, or None if it can."""

    @abstractmethod
    def launch(self, matrix: Matrix, params: LaunchParams) -> Outputs:
        """Run one recurrence on `matrix`."""

    def expand_basis(self, record: bytes, device: torch.device) -> float:
        """Run a packed `JcExpansion`. Returns its amplification of errors, or 0 if unknown."""
        raise NotImplementedError

    def run_lanczos(
        self, matrix: Matrix, x: Tensor, alpha: Tensor, terms: Tensor, factors: Tensor, grad: Any
    ) -> Tensor:
        """The output of a `JcLanczos`. `grad` is None, or receives the gradient of `alpha`."""
        raise NotImplementedError

    def iterate(
        self, matrix: Matrix, x: Tensor, K: int, alpha: float, projection: Projection
    ) -> Tensor | None:
        """What `ops.iteration` describes, with elements fixed at x. None if there is no kernel."""
        return None

    def launch_with_entry_grads(
        self, matrix: Matrix, transpose: Matrix, params: LaunchParams, dtype: torch.dtype
    ) -> tuple[Outputs, Tensor] | None:
        """What `ops.entry_gradients` describes, or None if there is no kernel for it."""
        return None

    def compute_sddmm(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        """For each stored entry (i, j), the sum of left[..., i, :] * right[..., j, :]."""
        left, right = (side.movedim(-2, 0).flatten(1) for side in (left, right))
        step = max(_SDDMM_CHUNK // max(left.shape[1], 1), 1)
        chunks = zip(pattern.rows.split(step), pattern.cols.split(step), strict=True)
        with torch.autocast(left.device.type, enabled=False):
            dots = [vecdot(left.index_select(0, i), right.index_select(0, j)) for i, j in chunks]
        return dots[0] if len(dots) == 1 else torch.cat(dots)

    def apply_dropout(self, x: Tensor, keys: Tensor, p: float) -> Tensor:
        """Dropout on `[N, G, C]`, where `keys[g]` selects the mask of x[:, g]; see `masks`."""
        rows, _, width = x.shape
        tags = masks.compute_tags(torch.arange(rows * width, device=x.device)).view(rows, 1, width)
        factors = masks.compute_factors(tags, keys[:, None], p, get_compute_dtype(x))
        return (factors * x).to(x.dtype).contiguous()

    def compress_features(
        self, x: Tensor, keys: Tensor | None, p: float, out_channels: int
    ) -> FeatureEntries | None:
        """The entries of a dense or sparse x after dropout, or None if BLAS is faster."""
        return None

    def multiply_with_dropout(self, matrix: Matrix, x: Tensor, keys: Tensor, p: float) -> Tensor:
        """A_g x[:, g] for each g, where A_g is A after the dropout that `keys[g]` selects."""
        values = matrix.compute_entry_values().to(get_compute_dtype(x))
        tags, products = masks.compute_tags(matrix.pattern.compute_mask_indices()), []
        for key, group in zip(keys, x.unbind(1), strict=True):
            factors = masks.compute_factors(tags, key, p, values.dtype)
            dropped = Matrix(matrix.pattern, values * factors)
            products.append(self.launch(dropped, LaunchParams(PRODUCT, group))[0])
        return torch.stack(products, 1)

    def run_dropped_pagerank(
        self, matrix: Matrix, x: Tensor, keys: Tensor, p: float, alpha: float, is_adjoint: bool
    ) -> Tensor:
        """What `ops.pagerank` describes, for a float32 or float64 `[N, C]` x and K > 0 keys."""
        z = total = x
        if not is_adjoint:
            for key in keys.split(1):
                z = self.multiply_with_dropout(matrix, z[:, None], key, p)[:, 0].lerp_(x, alpha)
            return z.contiguous()
        # With g_K = x and g_k = (1 - alpha) A_kᵀ g_(k+1), this is g_0 + alpha (g_1 + ... + g_K).
        for step, key in enumerate(reversed(keys.split(1)), 1):
            z = self.multiply_with_dropout(matrix.T, z[:, None], key, p)[:, 0].mul_(1 - alpha)
            total = total + z if step < len(keys) else z.add(total, alpha=alpha)
        return total.contiguous()
