"""The benchmark graphs: read from `DATA_DIRECTORY`, or else generated at the same size."""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import coalesce, to_undirected

from bench import ROOT

DATA_DIRECTORY = Path(os.environ.get("JACOBICONV_DATA", ROOT.parent / "shared" / "data"))


class Size(NamedTuple):
    node_count: int
    edge_count: int  # after symmetrising
    width: int  # the number of classes, where there are any


PAPER = {
    "texas": Size(183, 574, 5),
    "cornell": Size(183, 557, 5),
    "cora": Size(2708, 10_556, 7),
    "citeseer": Size(3327, 9104, 6),
    "chameleon": Size(2277, 62_792, 5),
    "actor": Size(7600, 53_411, 5),
    "pubmed": Size(19_717, 88_648, 3),
    "photo": Size(7650, 238_162, 8),
    "squirrel": Size(5201, 396_846, 5),
    "computers": Size(13_752, 491_722, 10),
    "grid_images": Size(10_000, 39_600, 50),
}
ADDITIONAL = {
    "dblp": Size(17_716, 105_734, 4),
    "coauthor_cs": Size(18_333, 163_788, 15),
    "as_caida": Size(26_475, 106_762, 16),
    "email_enron": Size(36_692, 367_662, 16),
    "deezer_hu": Size(47_538, 445_774, 16),
    "twitter": Size(81_306, 2_684_606, 16),
    "slashdot": Size(82_168, 1_086_763, 16),
}
GENERATED = {
    "powerlaw_1k": Size(1000, 10_000, 16),
    "powerlaw_170k": Size(170_000, 2_400_000, 16),
    "powerlaw_1m": Size(1_000_000, 10_000_000, 16),
    "powerlaw_2.5m": Size(2_500_000, 60_000_000, 47),
    "communities_170k": Size(170_000, 2_400_000, 16),
    "communities_2.5m": Size(2_500_000, 60_000_000, 47),
}
SIZES = PAPER | ADDITIONAL | GENERATED


def generate_power_law(node_count: int, edge_count: int, seed: int = 0) -> Tensor:
    """Directed edges whose endpoints are drawn with degree exponent 2.5, on shuffled nodes."""
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand(2, edge_count, generator=generator, dtype=torch.float64)
    return torch.randperm(node_count, generator=generator)[uniform.pow_(3).mul_(node_count).long()]


def generate_communities(
    node_count: int, edge_count: int, size: int = 2048, local_fraction: float = 0.8
) -> Tensor:
    """A power-law graph with `local_fraction` of its edges in blocks of `size` node indices."""
    generator = torch.Generator().manual_seed(1)
    source, target = generate_power_law(node_count, edge_count)
    neighbour = source // size * size + torch.randint(size, (edge_count,), generator=generator)
    is_local = torch.rand(edge_count, generator=generator) < local_fraction
    return torch.stack([source, neighbour.clamp_(max=node_count - 1).where(is_local, target)])


def get_path(name: str) -> Path:
    return DATA_DIRECTORY / ("more" if name in ADDITIONAL else "") / f"{name}.npz"


@lru_cache(maxsize=1)
def load_graph(
    name: str, directed: bool = False, device: torch.device | str = "cpu"
) -> tuple[Tensor, int]:
    """A sorted edge list with no duplicates, symmetrised unless `directed`, and its node count."""
    node_count, edge_count, _ = SIZES[name]
    if (path := get_path(name)).exists():
        with np.load(path) as file:
            edge_index = torch.from_numpy(file["edge_index"]).long()
    else:
        generate = generate_communities if name.startswith("communities") else generate_power_law
        edge_index = generate(node_count, edge_count // 2)
    edge_index = edge_index.to(device)
    return (coalesce if directed else to_undirected)(edge_index, num_nodes=node_count), node_count
