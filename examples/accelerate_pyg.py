"""Speed up an existing PyG model with one call, and check that its output is unchanged."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch_geometric.nn import APPNP, GCNConv
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf


class Net(torch.nn.Module):
    """An ordinary PyG model, which does not refer to this package."""

    def __init__(self):
        super().__init__()
        self.conv = GCNConv(32, 64)
        self.lin = torch.nn.Linear(64, 8)
        self.prop = APPNP(K=10, alpha=0.1)

    def forward(self, x, edge_index):
        return self.prop(self.lin(self.conv(x, edge_index).relu()), edge_index)


torch.manual_seed(0)
x, y = torch.randn(5000, 32), torch.randint(8, (5000,))
edge_index = to_undirected(torch.randint(5000, (2, 25_000)))
model = Net()


def measure_pass(repeat_count=7):
    """Return the median time of a forward and backward pass, in milliseconds."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        F.cross_entropy(model(x, edge_index), y).backward()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


expected, pyg_time = model(x, edge_index), measure_pass()
jf.accelerate(model, verbose=True)  # in place: the parameters and any optimizer stay valid
actual, fused_time = model(x, edge_index), measure_pass()

relative_error = ((actual - expected).norm() / expected.norm()).item()
print(f"relative difference of the outputs: {relative_error:.1e}")
print(f"forward and backward: {pyg_time:.1f} ms in PyG, {fused_time:.1f} ms accelerated")
