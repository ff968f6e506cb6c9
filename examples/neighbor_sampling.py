"""Train on sampled neighbourhoods, and then predict on the whole graph.

PyG's `NeighborLoader` needs pyg-lib or torch-sparse, so this example has its own small sampler.
With either installed, pass each of the loader's batches as `batch.x` and `batch.edge_index`.
"""

import torch
import torch.nn.functional as F
from torch_geometric.utils import sort_edge_index, to_undirected

import jacobiconv_fast as jf

FANOUTS = [10, 10]  # the neighbours to sample for each node, by hop

torch.manual_seed(0)
data = jf.training.load_data()  # a generated graph
data.edge_index = to_undirected(data.edge_index)
features, node_count = data.x.to_dense(), len(data.y)
train_index, test_index = torch.randperm(node_count).tensor_split([int(0.6 * node_count)])

sources, targets = sort_edge_index(data.edge_index, sort_by_row=False)
degrees = torch.bincount(targets, minlength=node_count)
offsets = degrees.cumsum(0) - degrees


def sample_subgraph(seed_nodes):
    """Return a subgraph's nodes, its relabelled edges, and the indices of `seed_nodes` in it."""
    visited, frontier, edge_ids = seed_nodes, seed_nodes, []
    for fanout in FANOUTS:
        frontier = frontier[degrees[frontier] > 0]
        draws = torch.randint(2**31, (len(frontier), fanout)) % degrees[frontier, None]
        edge_ids.append((offsets[frontier, None] + draws).unique())
        neighbors = sources[edge_ids[-1]].unique()
        frontier = neighbors[~torch.isin(neighbors, visited)]
        visited = torch.cat([visited, frontier])
    nodes, sampled_ids = visited.sort().values, torch.cat(edge_ids)
    edges = torch.stack([sources[sampled_ids], targets[sampled_ids]])
    return nodes, torch.searchsorted(nodes, edges), torch.searchsorted(nodes, seed_nodes)


# K is the number of hops. Under "rw" a node averages its neighbours, so the scale of its
# messages does not depend on how many were sampled.
class_count = int(data.y.max()) + 1
model = jf.JacobiConv(features.shape[1], class_count, K=len(FANOUTS), normalization="rw")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

for epoch in range(5):
    for seed_nodes in train_index[torch.randperm(len(train_index))].split(128):
        nodes, edge_index, seed_index = sample_subgraph(seed_nodes)
        logits = model(features[nodes], edge_index)  # a new graph in each call
        loss = F.cross_entropy(logits[seed_index], data.y[seed_nodes])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

model.eval()
with torch.no_grad():
    predictions = model(features, data.edge_index).argmax(1)
accuracy = (predictions == data.y)[test_index].float().mean().item()
print(f"test accuracy on the whole graph: {accuracy:.1%}")
