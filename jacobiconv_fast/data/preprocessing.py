"""Validates the features, selects their default preprocessing, and applies it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast._utils.limits import MAX_NODES, check_count

BLOCK_ELEMENTS = 2**20  # of a dense x, converted to float64 at a time
WIDE_DTYPES = torch.float64, torch.int64, torch.int32  # with more digits than float32
WORD_DROPOUT = 0.5, 0.5  # the default for a bag of words, and the only default of format 1
_WIDE_INPUT_DROPOUT = 0.2  # gains 2 to 6 points on embeddings, and costs a wide table about 1
_MIN_VOCABULARY = 100  # columns; a narrower matrix is a table
# The rows of a one-hot table have equal numbers of nonzeros. In text they vary by more than this.
_MIN_LENGTH_VARIATION = 0.1


class Scaling(NamedTuple):
    """Each column becomes (x - `shift`) * `scale`. Both are `[F]`, in float64."""

    shift: Tensor
    scale: Tensor


def read_features(data: Data) -> Tensor:
    """`x`, dense or coalesced, in float32 unless its dtype has more digits."""
    x = data.get("x")
    if not isinstance(x, Tensor):
        raise ValueError("the data has no features: it needs x, a dense or sparse [N, F] matrix")
    if x.dim() != 2 or not x.numel():
        raise ValueError(f"x must have shape [N, F] and not be empty, not {list(x.shape)}")
    if x.is_complex():
        raise TypeError(f"x must be real, not {x.dtype}")
    check_count("each dimension of x", max(x.shape), MAX_NODES)
    needs_float64 = x.dtype in WIDE_DTYPES
    # Autograd cannot save a tensor that was created in inference mode.
    x = x.to(torch.float64 if needs_float64 else torch.float32, copy=x.is_inference()).detach()
    x = x if x.layout == torch.strided else x.to_sparse_coo().coalesce()
    values = _get_values(x)
    if values.numel() and not torch.stack(values.aminmax()).float().isfinite().all():
        first = int(values.float().isfinite().logical_not().nonzero()[0, 0])
        node = int(x.indices()[0, first]) if x.is_sparse else first
        raise ValueError(f"x has a NaN or infinite feature at node {node}; fill it in or remove it")
    return x


def count_nonzeros(x: Tensor) -> int:
    return int(_get_values(x).count_nonzero())


def is_mostly_zero(x: Tensor) -> bool:
    return 2 * count_nonzeros(x) <= x.numel()


def is_bag_of_words(x: Tensor) -> bool:
    return x.shape[1] >= _MIN_VOCABULARY and is_mostly_zero(x)


def select_normalization(
    x: Tensor, normalize: bool | None, scale: bool | None
) -> tuple[bool, bool]:
    """The settings `normalize_features` and `scale_features`, with a default for each None."""
    if normalize and scale:
        raise ValueError("normalize_features and scale_features are both true; set only one")
    scale = normalize is None if scale is None else scale
    if normalize is None:
        normalize = not scale and is_mostly_zero(x) and not (_get_values(x) < 0).any()
    return normalize, scale


def select_dropout(x: Tensor) -> tuple[float, float]:
    """The defaults of the settings `input_dropout` and `dropout`.

    Words are redundant, but one column of a table may determine the label. There, dropout trains
    the filter to replace a node's own features by its neighbours'.
    """
    if is_bag_of_words(x):
        if x.is_sparse:
            lengths = x.indices()[0, x.values() != 0].bincount(minlength=len(x))
        else:
            lengths = torch.cat([block.count_nonzero(1) for block in _split_rows(x)])
        deviation, mean = torch.std_mean(lengths.double(), correction=0)
        if deviation > _MIN_LENGTH_VARIATION * mean:
            return WORD_DROPOUT
    return _WIDE_INPUT_DROPOUT if x.shape[1] >= _MIN_VOCABULARY else 0.0, 0.0


def transform_features(
    x: Tensor, normalize: bool | None, scaling: Scaling | None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Apply `scaling` in float64, or else `normalize` each row. A sparse `x` stays sparse."""
    x = x if x.layout == torch.strided else x.to_sparse_coo().coalesce()
    if scaling is None:
        x = x.to(dtype)
        return x * invert_row_sums(x)[:, None] if normalize else x
    shift, scale = (tensor.to(x.device) for tensor in scaling)
    if x.is_sparse:
        return (subtract_from_sparse(x.double(), shift) * scale).to(dtype)
    return torch.cat([((block - shift) * scale).to(dtype) for block in _split_rows(x)])


def invert_row_sums(x: Tensor) -> Tensor:
    """The reciprocal of each row's absolute sum, or 1 for a row of zeros."""
    sums = x.abs().sum(1).to_dense()
    return sums.where(sums != 0, 1).reciprocal()


def subtract_from_sparse(x: Tensor, shift: Tensor) -> Tensor:
    """`x - shift` for a COO matrix. Only the columns with a nonzero `shift` gain entries."""
    index = torch.cartesian_prod(torch.arange(len(x), device=x.device), shift.nonzero()[:, 0]).T
    offsets = torch.sparse_coo_tensor(index, shift[index[1]], x.shape, check_invariants=False)
    return (x - offsets).coalesce()


def _get_values(x: Tensor) -> Tensor:
    return x.values() if x.is_sparse else x


def _split_rows(x: Tensor) -> tuple[Tensor, ...]:
    return torch.split(x, BLOCK_ELEMENTS // x.shape[1] + 1)
