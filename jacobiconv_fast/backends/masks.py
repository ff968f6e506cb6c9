"""Dropout masks from counter-based random numbers, so that no mask is ever stored.

Each entry of a matrix has a *tag*, a hash of its index (see `compute_mask_indices`).
A *key* is a random int64 whose halves are a salt and an odd multiplier. An entry is
kept if (tag xor salt) · multiplier mod 2³² reaches the threshold. That product is uniform for
every tag, and costs two vector instructions. csrc/masks.h computes the same masks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


def generate_keys(
    *shape: int, device: torch.device | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """Random keys, from PyTorch's default generator unless another is given."""
    return torch.randint(-(2**63), 2**63 - 1, shape, device=device, generator=generator)


def advance_keys(keys: Tensor) -> None:
    """Step each key along a stream of its own, with Knuth's 64-bit congruential generator."""
    keys.mul_(6364136223846793005).add_(1442695040888963407)


def compute_tags(indices: Tensor) -> Tensor:
    """The tags of the int64 `indices`. The constants are those of Wellons's lowbias32."""
    tag = indices & _LOW_BITS
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        tag.bitwise_xor_(tag >> shift).mul_(multiplier).bitwise_and_(_LOW_BITS)
    return tag.bitwise_xor_(tag >> 16)


def compute_threshold(p: float) -> int:
    """The least hash that is kept when entries are dropped with probability `p`."""
    return min(round(p * 2**32), _LOW_BITS)


def compute_scale(p: float) -> float:
    """The factor on the entries that are kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def compute_factors(tag: Tensor, key: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """The scale for the entries that are kept and zero for the rest. `tag` and `key` broadcast."""
    hashes = (tag ^ key).mul_(key >> 32 | 1).bitwise_and_(_LOW_BITS)
    return (hashes >= compute_threshold(p)).to(dtype).mul_(compute_scale(p))


class Masks(NamedTuple):
    """Dropout at rate `p`, with one of the contiguous `keys` for each `width` channels."""

    keys: Tensor
    width: int
    p: float

    def get_abi_fields(self) -> tuple[int, int, int, float]:
        """A `JcMasks`."""
        return self.keys.data_ptr(), self.width, compute_threshold(self.p), compute_scale(self.p)
