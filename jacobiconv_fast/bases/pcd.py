"""Polynomial coefficient decomposition (PCD): alpha_k = beta_k * g_k, g_k = gamma_1 ... gamma_k.

`gamma` is `[K]` or `[K, C]`. When `gamma_max` is given it holds theta instead, and
gamma = gamma_max * tanh(theta). The kernels have their own copy of this in csrc/pcd.h.
"""

from itertools import accumulate

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import needs_tensor_path, to_widest_dtype


def to_columns(per_step: Tensor) -> Tensor:
    """A `[steps]` or `[steps, C]` tensor as a float64 matrix."""
    return to_widest_dtype(per_step if per_step.dim() == 2 else per_step[:, None])


def reduce_like(grad: Tensor, per_step: Tensor) -> Tensor:
    """The adjoint of `to_columns` and of broadcasting over channels."""
    width = per_step.shape[1] if per_step.dim() == 2 else 1
    return grad.sum_to_size(len(per_step), width).reshape(per_step.shape).to(per_step.dtype)


def compute_factors(gamma: Tensor, gamma_max: float | None) -> Tensor:
    """gamma_1 to gamma_K, as `[K, 1]` or `[K, C]` in float64."""
    return to_columns(gamma) if gamma_max is None else gamma_max * to_columns(gamma).tanh()


def compute_scales(gamma: Tensor, gamma_max: float | None = None) -> Tensor:
    """g_0 to g_K, as `[K+1, 1]` or `[K+1, C]` in float64."""
    factors = torch.nn.functional.pad(compute_factors(gamma, gamma_max), (0, 0, 1, 0), value=1.0)
    if needs_tensor_path(gamma.device):  # ONNX has no cumulative product before opset 26.
        return torch.stack(list(accumulate(factors.unbind(), torch.mul)))
    return factors.cumprod(0)


def scale_coefficients(
    coefficients: Tensor, gamma: Tensor | None, gamma_max: float | None = None
) -> Tensor:
    """alpha_0 to alpha_K, as `[K+1, 1]` or `[K+1, C]` in float64."""
    beta = to_columns(coefficients)
    return beta if gamma is None else beta * compute_scales(gamma, gamma_max)


def scale_terms(terms: Tensor, gamma: Tensor | None) -> Tensor:
    """g_k terms[..., k, :], in float64 if there is a `gamma`."""
    return terms if gamma is None else terms * compute_scales(gamma)


def compute_gamma_grad(
    grad_scales: Tensor, gamma: Tensor, gamma_max: float | None = None
) -> Tensor:
    """The gradient of `gamma` from that of `compute_scales`. It is exact at zeros of gamma."""
    factors = compute_factors(gamma, gamma_max)
    suffix_sums = [grad_scales[-1].double()]
    for k in reversed(range(len(gamma))):
        suffix_sums.append(grad_scales[k] + factors[k] * suffix_sums[-1])
    grad = compute_scales(gamma, gamma_max)[:-1] * torch.stack(suffix_sums[::-1])[1:]
    if gamma_max is not None:
        grad = grad * gamma_max * (1 - to_columns(gamma).tanh().square())
    return reduce_like(grad, gamma)


def compute_parameter_grads(
    grad_alpha: Tensor, coefficients: Tensor, gamma: Tensor | None, gamma_max: float | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `coefficients` and `gamma` from that of `scale_coefficients`."""
    if gamma is None:
        return reduce_like(grad_alpha, coefficients), None
    return (
        reduce_like(grad_alpha * compute_scales(gamma, gamma_max), coefficients),
        compute_gamma_grad(grad_alpha * to_columns(coefficients), gamma, gamma_max),
    )
