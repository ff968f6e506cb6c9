"""Runs this file under `torchrun`, with Gloo on loopback."""

import copy
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import jacobiconv_fast as jf
from tests import oracle
from tests.oracle import assert_close
from tests.processes import torchrun

N = 23
EDGES = oracle.random_edges(N, 70)


def check_sharded_layer(layer, shape, num_nodes):
    layer = layer.double()
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, 0.2, 1)
    x, grad = torch.randn(2, *shape, dtype=torch.float64)
    weight = torch.rand(70, dtype=torch.float64, requires_grad=True)
    sharded = jf.distributed.Sharded(layer, num_nodes)
    rows = ..., sharded.rows, slice(None)
    for edges in ((EDGES,), (EDGES, weight)):
        replicated_inputs = [*layer.parameters(), *edges[1:]]
        unsharded = layer(x.requires_grad_(), *edges)
        expected = torch.autograd.grad(unsharded, [x, *replicated_inputs], grad)

        local_x = x[rows].detach().requires_grad_()
        with mock.patch.object(
            dist, "all_to_all_single", wraps=dist.all_to_all_single
        ) as all_to_all_mock:
            z = sharded(local_x, *edges)
        assert all_to_all_mock.call_count == 2
        grads = torch.autograd.grad(z, [local_x, *replicated_inputs], grad[rows])
        assert_close(z, unsharded[rows])
        assert_close(grads[0], expected[0][rows])
        for partial_grad, total_grad in zip(grads[1:], expected[1:], strict=True):
            dist.all_reduce(partial_grad := partial_grad.contiguous())
            assert_close(partial_grad, total_grad)


def check_data_parallel_gradients(shard_rows):
    """DDP averages gradients over one graph's row shards if `shard_rows`, else over graphs."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    unsharded, x = jf.JacobiConv(6, 2, K=3).double(), torch.randn(N, 6).double()
    graphs = (
        [EDGES] if shard_rows else [oracle.random_edges(N, 70, seed) for seed in range(world_size)]
    )
    conv = copy.deepcopy(unsharded)
    sum(unsharded(x, edges).square().sum() for edges in graphs).backward()
    if shard_rows:
        conv.prop = jf.distributed.Sharded(conv.prop, N)
    model = DistributedDataParallel(conv)
    for _ in range(2):  # The second pass fails if a parameter was unused in the first.
        model.zero_grad()
        z = model(x[conv.prop.rows], EDGES) if shard_rows else model(x, graphs[rank])
        z.square().sum().backward()
    for parameter, expected in zip(conv.parameters(), unsharded.parameters(), strict=True):
        assert_close(parameter.grad * world_size, expected.grad)


def run_equivalence_checks():
    uneven_row_counts = [N - 4, 0, 4] if dist.get_world_size() == 3 else [2, N - 2]
    check_sharded_layer(jf.JacobiProp(7, K=4, a=2.0, b=-0.25), (N, 7), N)
    check_sharded_layer(jf.JacobiProp(5, K=4, learn_ab=True), (2, N, 5), uneven_row_counts)
    check_sharded_layer(jf.JacobiProp(1, K=4), (N, 1), N)  # more ranks than channels
    check_sharded_layer(jf.JacobiProp(4, K=4, shared_filter=True), (N, 4), uneven_row_counts)
    check_sharded_layer(jf.BernProp(4), (N, 2), N)
    check_sharded_layer(jf.APPNP(4, 0.1), (N, 5), N)
    check_data_parallel_gradients(shard_rows=True)
    check_data_parallel_gradients(shard_rows=False)
    with pytest.raises(TypeError, match="keep channels apart"):
        jf.distributed.Sharded(jf.TAGConv(2, 2), N)
    with pytest.raises(ValueError, match="one for each of"):
        jf.distributed.Sharded(jf.JacobiProp(2), [N])
    with pytest.raises(ValueError, match=r"x has 23 rows, but rank \d holds"):
        jf.distributed.Sharded(jf.JacobiProp(2), N)(torch.ones(N, 2), EDGES)


def simulate_rank_exit():
    sharded = jf.distributed.Sharded(jf.JacobiProp(4), N)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)  # Status 0, so that `torchrun` does not terminate the other ranks.
    sharded(torch.ones(N, 4)[sharded.rows], EDGES)


@pytest.mark.parametrize("world_size", [2, 3])
def test_outputs_and_gradients_match_single_process(world_size):
    job = torchrun(world_size, "-m", "tests.test_distributed", "run_equivalence_checks")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("finished") == world_size


def test_rank_exit_fails_job():
    job = torchrun(2, "-m", "tests.test_distributed", "simulate_rank_exit")
    assert job.returncode != 0
    assert "all_to_all_single" in job.stderr
    assert "finished" not in job.stdout


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
    print("finished")
