"""One epoch of LightGCN on Gowalla, with the BPR loss and Adam, against PyG's class."""

from functools import lru_cache
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import format_speedup, get_seconds

PATH = graphs.DATA_DIRECTORY / "more" / "gowalla.npz"
LIBRARIES = {"PyG": pyg, "ours": jf}
# Every step propagates over the whole graph, so an epoch's time is proportional to its steps.
BATCH_SIZE = 32_768  # 25 steps
WIDTH, LAYER_COUNT, LEARNING_RATE = 64, 3, 0.01


@lru_cache(maxsize=1)
def load_pairs(device: torch.device) -> tuple[Tensor, int, int]:
    """The training pairs, with the items numbered after the users, and the count of each."""
    with np.load(PATH) as file:
        user_count, item_count = int(file["num_users"]), int(file["num_items"])
        pairs = torch.from_numpy(file["train"]).long() + torch.tensor([[0], [user_count]])
    return pairs.to(device), user_count, item_count


def train_epoch(library: Any, device: torch.device) -> list[float]:
    """Each step's loss, from a new model and an empty graph cache."""
    pairs, user_count, item_count = load_pairs(device)
    edge_index = torch.cat([pairs, pairs.flip(0)], 1)
    jf.clear_cache()
    torch.manual_seed(0)
    model = library.LightGCN(user_count + item_count, WIDTH, LAYER_COUNT).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True), []
    for batch in torch.randperm(pairs.shape[1], device=device).split(BATCH_SIZE):
        users, items = pairs[:, batch]
        negatives = user_count + torch.randint_like(items, item_count)
        labelled = torch.stack([users.repeat(2), torch.cat([items, negatives])])
        optimizer.zero_grad()
        ranks = model(edge_index, labelled).chunk(2)
        loss = model.recommendation_loss(*ranks, node_id=labelled.unique())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def losses(device: torch.device) -> dict[str, list[float]]:
    """Each library's losses so far. It also loads the data and the optimizer's code, untimed."""
    load_pairs(device)
    torch.optim.Adam([torch.zeros(1, device=device)], fused=True).step()
    return {}


@pytest.mark.skipif(not PATH.exists(), reason=f"{PATH} does not exist")
@pytest.mark.parametrize("library", LIBRARIES)
def test_epoch(
    benchmark: Any, device: torch.device, losses: dict[str, list[float]], library: str
) -> None:
    # `measure` would add a warm-up epoch, which takes a minute for PyG.
    own = losses[library] = benchmark.pedantic(train_epoch, (LIBRARIES[library], device))
    metadata = {"step_count": len(own), "loss": round(own[-1], 6)}
    benchmark.extra_info.update(case="gowalla", implementation=library, **metadata)
    assert own[-1] < 0.9 * own[0]  # Any two untrained models have the loss ln 2.
    for other in losses.values():
        np.testing.assert_allclose(own, other, rtol=1e-4)


def build_tables(cases: Cases) -> dict[str, str]:
    records = cases["gowalla"]
    title = f"one epoch: {records['ours']['step_count']} steps of {BATCH_SIZE:,} pairs"
    rows = (
        [name, f"{get_seconds(r):.3g}", format_speedup(r, records["PyG"]), f"{r['loss']:.5f}"]
        for name, r in records.items()
    )
    return {"light-gcn": format_table([title, "seconds", "speed-up", "last loss"], rows)}
