"""Loads a graph: one of the paper's by name, a file, or a generated one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric import datasets
from torch_geometric.data import Data

from jacobiconv_fast.data.progress import show_reading

DATASETS = {
    "cora": (datasets.Planetoid, "Cora"),
    "citeseer": (datasets.Planetoid, "CiteSeer"),
    "pubmed": (datasets.Planetoid, "PubMed"),
    "computers": (datasets.Amazon, "Computers"),
    "photo": (datasets.Amazon, "Photo"),
    "chameleon": (datasets.WikipediaNetwork, "chameleon"),
    "actor": (lambda root, name: datasets.Actor(f"{root}/{name}"), "Actor"),
    "squirrel": (datasets.WikipediaNetwork, "squirrel"),
    "texas": (datasets.WebKB, "texas"),
    "cornell": (datasets.WebKB, "cornell"),
}
"""The graphs that `load_data` knows by name: the PyG class of each, and its name there."""


def load_data(
    source: str | Path | None = None,
    root: str | Path = "data",
    *,
    nodes: str | Path | None = None,
    id: str | None = None,
    target: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Data:
    """The graph as it is stored, with no preprocessing. Its `x` may be sparse.

    `source` is a name in `DATASETS`, which PyG downloads into `root`, or a file of a format in
    docs/data.md. A named graph comes without masks, since the paper draws its own splits. None
    generates a graph.

    `nodes` is a table with a row for each node, and `source` is then the edges. `id`, `target` and
    `features` name its columns. A model's `data_schema`, as `schema`, encodes the table as in
    training. `progress` shows a bar if standard error is a terminal.
    """
    if nodes is None and (id, target, features) != (None, None, None):
        raise ValueError("--id, --target and --features name columns of a node table; set --nodes")
    if source is None or (isinstance(source, str) and source.lower() in DATASETS):
        if nodes is not None:
            raise ValueError("--nodes needs a file of edges as DATA")
        return generate_graph() if source is None else _download_dataset(source.lower(), Path(root))
    if not (path := Path(source)).is_file():
        raise FileNotFoundError(f"{source} is neither a file nor one of {', '.join(DATASETS)}")
    if nodes is not None and not Path(nodes).is_file():
        raise FileNotFoundError(f"the node table {nodes} (--nodes) is not a file")
    from jacobiconv_fast.data import readers  # It imports pandas and SciPy, which take time.

    with show_reading(path, progress) as on_progress:
        if nodes is None:
            return readers.read_graph(path, None, on_progress)
        columns = id, target, features
        return readers.read_graph_with_nodes(path, Path(nodes), *columns, schema, on_progress)


def generate_graph(nodes: int = 3000, classes: int = 5, words: int = 500, seed: int = 0) -> Data:
    """A block model with bag-of-words features, whose edges and words both correlate with y."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(nodes) % classes

    def sample_pairs(per_node: int, count: int, homophily: float) -> Tensor:
        """Pairs (node, item). With probability `homophily`, the item is one of the node's class."""
        node = torch.arange(nodes).repeat_interleave(per_node)
        item = torch.randint(count // classes * classes, node.shape, generator=generator)
        is_same_class = torch.rand(node.shape, generator=generator, dtype=torch.float32) < homophily
        return torch.stack([node, (item - item % classes + y[node]).where(is_same_class, item)])

    x = torch.zeros(nodes, words, dtype=torch.float32)
    x[tuple(sample_pairs(20, words, 0.15))] = 1
    return Data(x=x, edge_index=sample_pairs(4, nodes, 0.45), y=y)


def _download_dataset(name: str, root: Path) -> Data:
    dataset, title = DATASETS[name]
    try:
        data = dataset(str(root), title)[0]
    except Exception as error:  # PyG passes on whatever its downloaders and parsers raise.
        raise OSError(
            f"could not download or read {name} ({type(error).__name__}: {error}); check the"
            f" connection, delete {root / title} if it is incomplete, or pass an .npz file"
        ) from error
    return Data(x=data.x, edge_index=data.edge_index, y=data.y)
