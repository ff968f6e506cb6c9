"""Finds the points of [0, 2] near which a response is unbounded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

_CANDIDATE_COUNT = 16
_ZOOM_POINTS, _ZOOM_STEPS = 257, 7  # Each step narrows a window 64 times, to 1e-14 in all.
# A response that is this many times larger at the first distance than at the second is unbounded.
_DISTANCES, _MIN_GROWTH = (1e-13, 1e-9), 1.25


@torch.no_grad()
def find_pole(evaluate: Callable[[Tensor], Tensor], lam: Tensor, gains: Tensor) -> float | None:
    """A pole of `evaluate`, or None. `gains` are its values at the ascending points `lam`.

    It narrows a window around each end of the range, and around the largest second differences.
    """

    def sample(points: Tensor) -> Tensor:
        values = evaluate(points.flatten()).cpu().view(points.shape)
        return values.nan_to_num(0, torch.inf, -torch.inf)  # 0/0 marks a removable singularity.

    curvature = _compute_curvature(gains.cpu()[None])
    is_peak = curvature == max_pool1d(curvature, 7, 1, 3)
    peaks = (curvature * is_peak)[0].topk(_CANDIDATE_COUNT).indices
    centres = torch.cat([lam.new_tensor([0, 2]), lam[peaks]])[:, None]
    offsets = torch.linspace(-1, 1, _ZOOM_POINTS, dtype=lam.dtype, device=lam.device)
    radius = 2 * float(lam.diff().max())
    for _ in range(_ZOOM_STEPS):
        points = centres.clamp(radius, 2 - radius) + radius * offsets
        points = points.clamp(0, 2)
        values = sample(points)
        if values.isinf().any():
            return float(points[values.isinf()][0])
        best = points.gather(1, _compute_curvature(values).argmax(1, keepdim=True))
        centres = torch.cat([centres[:2], best[2:]])
        radius *= 4 / (_ZOOM_POINTS - 1)

    distances = torch.outer(lam.new_tensor(_DISTANCES), lam.new_tensor([-1, 1]))
    points = centres[..., None] + distances
    points = points.where((points >= 0) & (points <= 2), centres[..., None] - distances)
    near, far = sample(points).abs().amax(2).unbind(1)
    is_pole = (near > _MIN_GROWTH * far) & (near > gains.abs().max().cpu())
    return float(centres[is_pole][0]) if is_pole.any() else None


def _compute_curvature(values: Tensor) -> Tensor:
    return pad(values.diff(2).abs(), (1, 1))
