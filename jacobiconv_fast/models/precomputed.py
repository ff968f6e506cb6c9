"""Runs a linear model on batches of precomputed terms, one seed at a time and with no graph."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from jacobiconv_fast._utils.array_files import check_disk_space
from jacobiconv_fast.data import preprocessing
from jacobiconv_fast.data.projection import fit_projection
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.models import MODELS, create_model, get_model_class
from jacobiconv_fast.models.base import SAVED_KEYS, ModelSettings, Sizes
from jacobiconv_fast.models.custom import seed_global_generators
from jacobiconv_fast.nn import JacobiConv

_MAX_MEMORY_BYTES = 2**27  # Larger terms go to a file.
_MAX_EXACT_BYTES = 2**30  # of the terms of a bag of words, before it is projected by default
_DEFAULT_COMPONENTS = 256


class Terms(NamedTuple):
    """`values[rows[node]]` is the `[K+1, width + 1]` terms of a labelled node."""

    values: np.ndarray[Any, Any]
    rows: Tensor
    projection: Tensor | None  # `[F, width]`, if the features were projected


def check_batch_support(model: str) -> None:
    """Raise unless `model` can train from precomputed terms."""
    supported = [name for name, cls in MODELS.items() if cls.conv_class is not None]
    if model not in supported:
        raise ValueError(
            f"batch_size needs a model that is linear in x, one of {', '.join(supported)}, not"
            f" {model!r}"
        )


def select_components(x: Tensor, K: int, row_count: int) -> int | None:
    """The default of the setting `components`. A table's columns are never projected."""
    is_large = _count_bytes(row_count, K, x.shape[1]) > _MAX_EXACT_BYTES
    is_wide = x.shape[1] > _DEFAULT_COMPONENTS
    return (
        _DEFAULT_COMPONENTS if is_large and is_wide and preprocessing.is_bag_of_words(x) else None
    )


def compute_terms(
    settings: ModelSettings, x: Tensor, graph: Graph, is_stored: Tensor, components: int | None
) -> Terms:
    """The terms of the preprocessed `x` at the nodes where `is_stored` holds."""
    index, width = is_stored.nonzero()[:, 0], min(components or x.shape[1], x.shape[1])
    byte_count = _count_bytes(len(index), settings.K, width)
    if uses_file := byte_count > _MAX_MEMORY_BYTES:
        try:
            check_disk_space(Path(tempfile.gettempdir()), byte_count)
        except OSError as error:
            advice = " with TMPDIR; a lower K or components makes the terms smaller"
            raise OSError(error.errno, f"{error.strerror}{advice}") from None
    projection = fit_projection(x.cpu(), width) if width < x.shape[1] else None
    x = (x if projection is None else x.cpu() @ projection).to(graph.matrix.device)
    conv = _create_conv(settings, Sizes(len(x), width, 1), Generator()).to(x.device)
    if uses_file:
        # The mapping outlives the file's name, so even a killed training run leaves nothing.
        with tempfile.TemporaryDirectory(prefix="jacobiconv-") as directory:
            values = conv.precompute_terms(x, graph, index=index, out=Path(directory, "terms.npy"))
    else:
        values = np.empty((len(index), settings.K + 1, width + 1), np.float32)
        conv.precompute_terms(x, graph, index=index, out=values)
    return Terms(values, is_stored.cumsum(0) - 1, projection)


class TermsModel:
    """The layer of `settings.model` on `terms`. Its best parameters apply to unprojected x."""

    is_capturable = False

    def __init__(
        self,
        settings: ModelSettings,
        sizes: Sizes,
        generator: Generator,
        terms: Terms,
        device: torch.device,
    ) -> None:
        self.generator, self._terms, self._device = generator, terms, device
        self.sizes = sizes._replace(in_channels=terms.values.shape[2] - 1)
        self._conv = _create_conv(settings, self.sizes, generator).to(self._device)
        self.parameters = {SAVED_KEYS[name]: p for name, p in self._conv.named_parameters()}
        self._best = {key: p.detach().clone() for key, p in self.parameters.items()}

    def compute_batch_logits(self, nodes: Tensor, keys: Tensor | None) -> Tensor:
        """`[len(nodes), 1, C]`, with the dropout masks of `keys`, or in evaluation mode."""
        rows = self._terms.rows[nodes].numpy()
        batch = torch.from_numpy(self._terms.values[rows]).to(self._device)
        with nullcontext() if keys is None else seed_global_generators(int(keys[0]), self._device):
            logits: Tensor = self._conv.train(keys is not None).forward_terms(batch)
        return logits[:, None]

    def record_best(self, is_best: Tensor) -> None:
        for key, parameter in self.parameters.items():
            torch.where(is_best, parameter, self._best[key], out=self._best[key])

    def restore_best(self, index: int) -> dict[str, Tensor]:
        """Load the recorded parameters, and return them as a saved model holds them."""
        for key, parameter in self.parameters.items():
            parameter.detach().copy_(self._best[key])
        best, projection = {key: p.cpu() for key, p in self._best.items()}, self._terms.projection
        weight = best["weight"].T if projection is None else projection @ best["weight"].T
        return best | {
            "weight": weight,
            "bias": best["bias"][None],
            "theta": best["theta"][:, None],
        }


def _count_bytes(row_count: int, K: int, width: int) -> int:
    return 4 * row_count * (K + 1) * (width + 1)


def _create_conv(settings: ModelSettings, sizes: Sizes, generator: Generator) -> JacobiConv:
    """The model as one layer, initialized from `generator`."""
    model, conv_class = create_model(settings, sizes), get_model_class(settings.model).conv_class
    assert conv_class is not None
    model.initialize_weights(generator)
    options = settings.model_dump(include={"input_dropout", "dropout"})
    options |= model.get_filter_options(settings)
    with torch.device("meta"):  # The layer's own initialization would use the global generator.
        conv = conv_class(sizes.in_channels, sizes.out_channels, **options)
    conv.load_state_dict(dict(model.state_dict()), assign=True)
    return conv
