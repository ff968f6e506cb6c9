"""The feature matrix in the layout that training multiplies by, shared by all seeds."""

import torch
from torch import Tensor

from jacobiconv_fast._utils.limits import MAX_EDGES, check_count
from jacobiconv_fast.data import preprocessing
from jacobiconv_fast.data.dense_dropout import DenseDroppedProduct
from jacobiconv_fast.data.preprocessing import Scaling
from jacobiconv_fast.graph import Matrix, SparsityPattern
from jacobiconv_fast.graph.convention import sum_by_node
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.dropout import dropped_product
from jacobiconv_fast.ops.products import product

# The layout determines a seed's dropout masks, so it must not depend on the device.
# Stored sparsely, in both orientations, a value takes up to 44 bytes. Below this density that is
# less than a dense matrix and its centred copy.
_SPARSE_DENSITY = 0.15
# Up to this many values, the faster layout is used. With dropout, the CPU's sparse product is twice
# as fast as a dense one for each of ten seeds, even when no entry is zero.
_SMALL_VALUE_COUNT = 2**22
_MEDIAN_ROWS = 255

# The shift, or None if it is zero, and the scale of each seed, as `[F, seeds, 1]`.
StackedScaling = tuple[Tensor | None, Tensor]


class FeatureMatrix:
    """X on `device`, for products of shape `[N, seeds, C]`.

    Seeds have different training nodes and so different scalings, yet share one stored matrix:
    a scaling is applied to the weights. Columns that will be centred are stored less their median
    over `reference_nodes`. That keeps zeros, avoids cancellation in float32, and makes dropout
    replace an entry by a typical value. Without dropout the median does not affect the result.
    `reference_nodes` is None if the columns are not scaled.
    """

    def __init__(
        self,
        x: Tensor,
        device: torch.device,
        normalize: bool = False,
        reference_nodes: Tensor | None = None,
        input_dropout: float | None = None,
    ) -> None:
        self.num_nodes, self.num_features = x.shape
        self.is_bag_of_words = preprocessing.is_bag_of_words(x)
        is_sparse_faster = bool(input_dropout) or preprocessing.is_mostly_zero(x)
        self._origin = None if reference_nodes is None else self._select_origin(x, reference_nodes)
        x = _subtract_origin(x, self._origin).to(device)
        self.device = x.device
        self._dense = None if prefers_sparse_layout(x, is_sparse_faster) else x.to_dense()
        # Presets and studies of format 1 have no scaling, and keep the masks that scored them.
        stored = x if self._dense is None else self._dense[:0]
        self.context = DispatchContext(_to_matrix(stored, reference_nodes is None))
        # Rows are scaled after the product, so that binary features need no stored values.
        self._row_scale = preprocessing.invert_row_sums(x)[:, None, None] if normalize else None

    def fit_scaling(self, train_nodes: Tensor) -> Scaling | None:
        """Standardize the columns of a table. Scale a bag of words to a mean row sum near 1.

        Word columns share the last factor, so rows keep their relative length. A bag of words
        may have numeric columns too, which are standardized.
        """
        if self._origin is None:
            return None
        counts, sums, squares = self._sum_columns(train_nodes.to(self.device)).cpu()
        mean, mean_square = sums / len(train_nodes), squares / len(train_nodes)
        variance = mean_square - mean.square()
        is_constant = variance <= 1e-12 * mean_square
        shift, scale = self._origin + mean, variance.rsqrt().masked_fill(is_constant, 1)
        if not self.is_bag_of_words:
            return Scaling(shift, scale)
        is_word = self._origin == 0
        word_count = max(float(counts[is_word].sum()) / len(train_nodes), 1)
        magnitudes = (squares / counts).sqrt()  # NaN for a word in no training node
        magnitudes = magnitudes.where(counts > 0, magnitudes[is_word].nanmedian()).nan_to_num(1)
        word_scale = (magnitudes * word_count).reciprocal()
        return Scaling(shift.masked_fill(is_word, 0), word_scale.where(is_word, scale))

    def stack_scalings(self, scalings: list[Scaling | None]) -> StackedScaling | None:
        """The results of `fit_scaling` for a group of seeds, in the form that `multiply` takes."""
        if self._origin is None:
            return None
        shift = torch.stack([scaling.shift - self._origin for scaling in scalings if scaling], 1)
        scale = torch.stack([scaling.scale for scaling in scalings if scaling], 1)
        shift, scale = (part[..., None].to(self.device, torch.float32) for part in (shift, scale))
        return shift if shift.any() else None, scale

    def multiply(
        self, weight: Tensor, scaling: StackedScaling | None, keys: Tensor | None, p: float
    ) -> Tensor:
        """dropout(X) @ weight[:, seed] for `weight` `[F, seeds, C]`. No `keys` means no dropout."""
        shift, scale = scaling or (None, None)
        weight = weight if scale is None else weight * scale
        shape, x = (self.num_nodes, self.num_features), self._dense
        if keys is None or not p:
            flat = weight.flatten(1)
            out = product(flat, None, *shape, False, self.context) if x is None else x @ flat
            out = out.view(-1, *weight.shape[1:])
        elif x is None:
            out = dropped_product(weight, keys, p, *shape, False, self.context)
        else:
            out = DenseDroppedProduct.apply(weight, x, keys, p, self.context)
        # The gradient of a subtraction would negate a tensor as large as `out`.
        out = out if shift is None else out + (shift * weight).sum(0).neg()
        return out if self._row_scale is None else out * self._row_scale

    def _select_origin(self, x: Tensor, nodes: Tensor) -> Tensor:
        nodes = nodes[:: len(nodes) // _MEDIAN_ROWS + 1].to(x.device)
        sample = x.index_select(0, nodes).cpu()
        columns = torch.arange(self.num_features)
        if sample.is_sparse:  # Only these columns can have a nonzero median.
            counts = sample.coalesce().indices()[1].bincount(minlength=self.num_features)
            columns = columns[2 * counts >= len(nodes)]
            sample = sample.index_select(1, columns).to_dense()
        median = sample.median(0).values.double()
        if self.is_bag_of_words:  # A binary column is a word, however frequent.
            median *= ((sample != 0) & (sample != 1)).any(0)
        return median.new_zeros(self.num_features).index_copy_(0, columns, median)

    def _sum_columns(self, nodes: Tensor) -> Tensor:
        """`[3, F]`: the nonzero count, the sum and the sum of squares of the rows `nodes`."""

        def list_powers(values: Tensor) -> list[Tensor]:
            values = values.double()
            return [(values != 0).double(), values, values.square()]

        if self._dense is not None:
            totals = self._dense.new_zeros(3, self.num_features, dtype=torch.float64)
            for block in nodes.split(preprocessing.BLOCK_ELEMENTS // self.num_features + 1):
                totals += torch.stack([power.sum(0) for power in list_powers(self._dense[block])])
            return totals
        matrix = self.context.matrix
        rows, cols = matrix.pattern.rows, matrix.pattern.cols
        is_train = rows.new_zeros(self.num_nodes, dtype=torch.bool).index_fill_(0, nodes, True)
        selected = is_train.index_select(0, rows).nonzero()[:, 0]
        cols, powers = cols[selected], list_powers(matrix.compute_entry_values()[selected])
        return torch.stack([sum_by_node(power, cols, self.num_features) for power in powers])


def prefers_sparse_layout(x: Tensor, is_sparse_faster: bool) -> bool:
    """Whether `x` is small and faster when sparse, or takes less memory when sparse."""
    count = preprocessing.count_nonzeros(x)
    is_small = count <= _SMALL_VALUE_COUNT
    return (is_small and is_sparse_faster) or count <= _SPARSE_DENSITY * x.numel()


def _subtract_origin(x: Tensor, origin: Tensor | None) -> Tensor:
    """`x - origin` in float32, rounded after the subtraction, in the layout of `x`."""
    if origin is None or not origin.any():
        return x.float()
    origin = origin.to(x.device, x.dtype)
    if x.is_sparse:
        return preprocessing.subtract_from_sparse(x, origin).float()
    return torch.sub(x, origin, out=x.new_empty(x.shape, dtype=torch.float32))


def _to_matrix(x: Tensor, masks_by_position: bool) -> Matrix:
    x = x.to_sparse_coo()
    (rows, cols), values = x.indices().int().contiguous(), x.values()
    check_count("the number of stored features", len(values), MAX_EDGES)
    pattern = SparsityPattern(rows, cols, (len(x), x.shape[1]), masks_by_position=masks_by_position)
    return Matrix(pattern, None if (values == 1).all() else values)
