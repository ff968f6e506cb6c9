"""From a response to the coefficients of a polynomial filter."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.bases import Basis, Chebyshev, check_basis
from jacobiconv_fast.functional import poly_filter, poly_stack
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.spectral.chebyshev import compute_nodes, expand_in_chebyshev, to_series
from jacobiconv_fast.spectral.operator import prepare_operator
from jacobiconv_fast.spectral.poles import find_pole
from jacobiconv_fast.spectral.responses import Response

_CHEBYSHEV = Chebyshev()
_MIN_SAMPLES = 1024
_SEARCH_SAMPLES = 8 * MAX_K  # for selecting K
_SEARCH_BLOCK = 32  # degrees whose errors are computed together
_SMOOTH_TAIL = 1e-13  # A series that decays to this fraction of its largest term has no pole.
_CHANGE_TOLERANCE = 1e-6  # what a change of basis may lose, as a fraction of the series' norm
_MAX_ROUNDING_ERROR = 5e-4  # of a filter in the default dtype, as a fraction of its largest gain


def fit_filter(
    response: Response, K: int | None = None, basis: Basis = _CHEBYSHEV, *, tolerance: float = 1e-4
) -> Tensor:
    """The `[K+1]` float64 coefficients in `basis` of a polynomial close to `response`.

    `response` maps a tensor of λ in [0, 2] to the gain at each. The polynomial is its Chebyshev
    series up to degree K, whatever the basis, and so is near the one of least maximum error.
    With no `K` it has the lowest degree whose maximum error is at most `tolerance` times the
    largest gain. Gradients reach the tensors that `response` uses.
    """
    series = _fit_series([response], K, tolerance)[0]
    K = len(series) - 1
    if isinstance(check_basis(basis), Chebyshev) and basis == _CHEBYSHEV:
        return series
    change = expand_in_chebyshev(basis, K).to(series.device)
    if change.isfinite().all():
        # At a high degree monomials are numerically dependent, so take the minimum-norm solution.
        sizes = change.abs().amax(0).clamp(min=torch.finfo(change.dtype).tiny)
        coefficients: Tensor = torch.linalg.pinv(change / sizes) @ series / sizes
        if (change @ coefficients - series).norm() <= _CHANGE_TOLERANCE * series.norm():
            _check_cancellation(coefficients, series, basis)
            return coefficients
    raise ValueError(
        f"{type(basis).__name__} cannot express this response at K = {K} in float64;"
        " lower K, or use basis=bases.Chebyshev()"
    )


@torch.no_grad()
def _check_cancellation(coefficients: Tensor, series: Tensor, basis: Basis) -> None:
    """Raise if the terms are so much larger than their sum that the default dtype loses it."""
    K, dtype = len(series) - 1, torch.promote_types(torch.get_default_dtype(), torch.float32)
    if basis.get_expansion(K, series.device).change is not None:
        return  # The coefficients are mixed in float64, before the kernel rounds them.
    z = torch.cat([compute_nodes(K + 1), torch.tensor([-1, 1], device="cpu")]).to(series.device)
    values = basis.evaluate(z, K)
    total, largest = (values.abs() @ coefficients.abs()).max(), (values @ coefficients).abs().max()
    if total * torch.finfo(dtype).eps / 2 > _MAX_ROUNDING_ERROR * largest:
        raise ValueError(
            f"in the basis {basis} at K = {K}, the terms of this response are {total / largest:.0e}"
            f" times their sum, and cancel in {dtype}; lower K, or use basis=bases.Chebyshev()"
        )


def filter_bank(
    x: Tensor,
    graph: Adjacency,
    responses: Sequence[Response],
    K: int | None = None,
    *,
    tolerance: float = 1e-4,
) -> Tensor:
    """Each response, fitted as by `fit_filter`, applied to `x`: `[len(responses), ..., N, C]`.

    The whole bank is one launch of K steps, where by default K is the highest that any one needs.
    """
    check_signal("x", x)
    if not isinstance(responses, Sequence) or not responses:
        raise TypeError(f"responses must be a list of one or more functions, not {responses!r}")
    series = _fit_series(responses, K, tolerance).to(x.device)
    K = series.shape[1] - 1
    entry_count = len(prepare_operator(x, graph).context.matrix.pattern.rows)
    if len(series) == 1:
        return poly_filter(x, graph, series[0], _CHEBYSHEV)[None]
    if _is_tiling_cheaper(x, entry_count, len(series), K):
        copies = x.tile(len(series))
        bank = poly_filter(copies, graph, series.T.repeat_interleave(x.shape[-1], 1), _CHEBYSHEV)
        return torch.unflatten(bank, -1, (len(series), -1)).movedim(-2, 0)
    terms = poly_stack(x.to(get_compute_dtype(x)), graph, K, _CHEBYSHEV)
    series = series.to(terms.dtype)
    # One channel makes this a single matrix product, in place of a small one for each node.
    bank = (terms[..., 0] @ series.T)[..., None] if x.shape[-1] == 1 else series @ terms
    return bank.movedim(-2, 0).to(x.dtype)


def _is_tiling_cheaper(x: Tensor, entry_count: int, filter_count: int, K: int) -> bool:
    """Whether to give each filter its own channels, rather than to store the terms and mix them.

    Measured on a CPU, in units of gathering one edge: a step costs each row 10 more, and storing a
    term costs it 100 once the terms are so large that the allocator maps fresh pages for them.
    """
    is_large = (K + 1) * x.numel() * x.itemsize > 2**25
    return is_large and (filter_count - 1) * (entry_count / x.shape[-2] + 10) < 100


def _fit_series(responses: Sequence[Response], K: int | None, tolerance: float) -> Tensor:
    """The Chebyshev series of each response, as `[len(responses), K+1]`."""
    if not isinstance(tolerance, Real):
        raise TypeError(f"tolerance must be a number, not {tolerance!r}")
    if not 0 < float(tolerance) < math.inf:
        raise ValueError(f"tolerance must be positive and finite, not {tolerance}")
    K = None if K is None else check_count("K", K, MAX_K)
    count = _SEARCH_SAMPLES if K is None else max(2 * (K + 1), _MIN_SAMPLES)
    lam = 1 - compute_nodes(count)
    gains = torch.stack([_evaluate_response(response, lam) for response in responses])
    series = to_series(gains, count - 1)
    sizes = series.detach().abs()
    tails, peaks = sizes[:, -count // 4 :].amax(1).tolist(), sizes.amax(1).tolist()
    for index, (tail, peak) in enumerate(zip(tails, peaks, strict=True)):
        if not tail <= _SMOOTH_TAIL * peak < math.inf:
            _check_bounded(responses[index], lam, gains[index].detach())
    if K is None:
        degrees = [
            _select_degree(response, row.detach().cpu(), tolerance)
            for response, row in zip(responses, series, strict=True)
        ]
        kept = [row[: degree + 1] for row, degree in zip(series, degrees, strict=True)]
        return pad_sequence(kept, batch_first=True)
    return series[:, : K + 1].contiguous()


def _check_bounded(response: Response, lam: Tensor, gains: Tensor) -> None:
    if not gains.isfinite().all():
        index = int(gains.isfinite().logical_not().nonzero()[0])
        gain, point = gains[index].item(), lam[index].item()
        raise ValueError(f"response must be finite on [0, 2], but is {gain} at λ = {point:.3g}")
    if (pole := find_pole(partial(_evaluate_response, response), lam, gains)) is not None:
        raise ValueError(f"response must be finite on [0, 2], but has a pole at λ = {pole:.3g}")


@torch.no_grad()
def _select_degree(response: Response, series: Tensor, tolerance: float) -> int:
    """The lowest degree at which `series` is within `tolerance` of `response`."""
    angles = torch.linspace(0, math.pi, _SEARCH_SAMPLES + 1, dtype=series.dtype, device="cpu")
    gains = _evaluate_response(response, 1 - angles.cos()).cpu()
    angles, residual = angles[gains.isfinite()], gains[gains.isfinite()]  # without 0/0
    largest, min_error = float(residual.abs().max()), math.inf
    # No polynomial that omits a term c T_k has a maximum error under |c| / 2.
    omitted = series.abs().flip(0).cummax(0).values.flip(0)[1 : MAX_K + 2]
    first = min(int((omitted > 2 * tolerance * largest).sum()), MAX_K)
    for degrees in torch.arange(MAX_K + 1, device="cpu").split(_SEARCH_BLOCK):
        cosines = torch.outer(degrees.double(), angles).cos_()
        if degrees[-1] < first:
            residual = residual - series[degrees] @ cosines
            continue
        residuals = residual - cosines.mul_(series[degrees, None]).cumsum_(0)
        errors, residual = residuals.abs().amax(1), residuals[-1]
        if (errors <= tolerance * largest).any():
            return int(degrees[errors <= tolerance * largest][0])
        min_error = min(min_error, float(errors.min()))
    raise ValueError(
        f"no K up to {MAX_K:,} fits response within tolerance = {tolerance:g}; the error reaches"
        f" {min_error / largest:.2g} of its largest gain. Raise tolerance, smooth the response,"
        " or pass K"
    )


def _evaluate_response(response: Response, lam: Tensor) -> Tensor:
    if not callable(response):
        raise TypeError(f"response must be a function of a tensor of λ, not {response!r}")
    gains = response(lam.clone())
    if not isinstance(gains, Tensor) or gains.is_complex():
        kind = gains.dtype if isinstance(gains, Tensor) else type(gains).__name__
        raise TypeError(f"response must return a real tensor, not {kind}")
    if gains.shape != lam.shape:
        raise ValueError(
            f"response must return one gain for each λ, shape {list(lam.shape)},"
            f" not {list(gains.shape)}"
        )
    return gains.double()
