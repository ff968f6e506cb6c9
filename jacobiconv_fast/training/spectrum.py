"""The spectral analysis of a dataset, or of a trained model on it, after preprocessing."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast import bases, spectral
from jacobiconv_fast.data import edges, preprocessing
from jacobiconv_fast.data.attributes import check_data
from jacobiconv_fast.data.features import prefers_sparse_layout
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.training.classifier import Classifier
from jacobiconv_fast.training.environment import Device, select_device
from jacobiconv_fast.training.settings import Settings

# The density's error falls with the root of this times the number of nodes.
_NOISE_CHANNELS = 32
# Each column costs a pass over the graph, however few entries it has. Sparse features with more
# columns and more elements than this are hashed into that many columns.
_SKETCH_COLUMNS, _EXACT_ELEMENTS = 256, 2**24


class Spectrum(NamedTuple):
    """The features count as one channel. A model's signal has a channel for each class."""

    num_nodes: int
    K: int
    density: spectral.Density
    best: bases.Jacobi | None  # None if the signal has too few frequencies for any basis
    named_bases: dict[str, bases.Basis]
    conditions: dict[str, Tensor]  # by the names in `named_bases`
    universality: spectral.Universality | None
    is_estimate: bool  # The features were hashed into fewer columns.


@torch.no_grad()
def compute_signal(
    data: Data, classifier: Classifier | None = None, device: Device = None
) -> tuple[Tensor, Graph]:
    """The features and graph under the paper's preprocessing, or those of a model's filter."""
    if classifier is not None:
        module, arguments = classifier.prepare_module(data, device)
        model, (x, graph) = module.get_filter_model(), module.preprocess(*arguments)
        return model.encode(x), graph
    check_data(data, uses_split=False)
    device, x = select_device(device), preprocessing.read_features(data)
    num_nodes = edges.count_nodes(data)
    normalize, _ = preprocessing.select_normalization(x, None, False)
    is_sparse = prefers_sparse_layout(x, preprocessing.is_mostly_zero(x))
    x = (x.to_sparse_coo() if is_sparse else x.to_dense()).to(device)
    edge_list = edges.preprocess_edges(*edges.get_adjacency(data), num_nodes, True, device)
    return preprocessing.transform_features(x, normalize, None), Graph(*edge_list, num_nodes)


def _sketch_columns(x: Tensor) -> Tensor:
    """A count sketch: each column of a sparse `x` is added to a random one, with a random sign.

    The sum over the columns of xᵀ p(Â) x keeps its expectation, for every polynomial p.
    """
    generator = torch.Generator().manual_seed(0)
    buckets = torch.randperm(x.shape[1], generator=generator, device="cpu") % _SKETCH_COLUMNS
    signs = 2 * torch.randint(2, x.shape[1:], generator=generator, device="cpu") - 1
    index = torch.stack([torch.arange(len(signs)), buckets])
    return x @ torch.sparse_coo_tensor(index, signs, check_invariants=False).to(x)


def analyze_spectrum(
    data: Data,
    classifier: Classifier | None = None,
    K: int | None = None,
    num_moments: int = 32,
    universality: bool = False,
    device: Device = None,
) -> Spectrum:
    """Everything that the `spectrum` command shows. `K` is the model's by default, or 10.

    With no model and no features the signal is white noise, which shows the graph's own spectrum.
    """
    if classifier is None and "x" not in data:
        if (num_nodes := edges.count_nodes(data)) == 0:
            raise ValueError("the graph has no nodes, and so no spectrum")
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(num_nodes, _NOISE_CHANNELS, generator=generator, device="cpu")
        data = copy.copy(data).update({"x": torch.nn.functional.normalize(noise)})
    # First, because it rejects large graphs. Theorem 4.1 is about the features, whatever the model.
    counts = spectral.universality(*compute_signal(data, None, device)) if universality else None
    x, graph = compute_signal(data, classifier, device)
    is_estimate = x.is_sparse and x.shape[1] > _SKETCH_COLUMNS and x.numel() > _EXACT_ELEMENTS
    x = _sketch_columns(x) if is_estimate else x
    K = (classifier.settings if classifier else Settings()).K if K is None else K
    hessian = spectral.Hessian(x, graph, K, shared_filter=classifier is None)
    lam, density = spectral.signal_density(x, graph, num_moments)
    density = density if classifier else density.sum(1, keepdim=True)

    classes = bases.Monomial, bases.Chebyshev, bases.Bernstein
    named_bases: dict[str, bases.Basis] = {cls.__name__.lower(): cls() for cls in classes}
    best = None
    if not hessian.is_singular:
        named_bases["best jacobi"] = best = bases.Jacobi(*hessian.best_ab())
    conditions = {name: hessian.condition(basis).cpu() for name, basis in named_bases.items()}
    on_cpu = spectral.Density(lam.cpu(), density.cpu())
    return Spectrum(graph.num_nodes, K, on_cpu, best, named_bases, conditions, counts, is_estimate)
