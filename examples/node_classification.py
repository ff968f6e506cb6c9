"""Train JacobiConv on a whole graph, first in a plain PyTorch loop and then with `fit`."""

import torch
import torch.nn.functional as F
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf

torch.manual_seed(0)
data = jf.training.load_data()  # a generated graph; load_data("cora") downloads Cora
node_count, feature_count = data.x.shape
train_index, test_index = torch.randperm(node_count).tensor_split([int(0.6 * node_count)])

# A linear layer, and then a learnt polynomial filter for each class.
model = jf.JacobiConv(feature_count, int(data.y.max()) + 1, K=10, input_dropout=0.5)
graph = model.prepare(to_undirected(data.edge_index), num_nodes=node_count)  # or pass the edges
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(model(data.x, graph)[train_index], data.y[train_index]).backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    predictions = model(data.x, graph).argmax(1)
    gains = model.frequency_response(torch.tensor([0.0, 1.0, 2.0])).mean(1)
accuracy = (predictions == data.y)[test_index].float().mean().item()
print(f"test accuracy: {accuracy:.1%}")
print("mean gain at eigenvalues 0, 1 and 2:", ", ".join(f"{gain:.2f}" for gain in gains))

# `fit` adds splits, feature scaling and early stopping, and trains the seeds side by side.
result = jf.training.fit(data, seeds=3, epochs=100)
for run in result.runs:
    print(f"fit, seed {run.seed}: {run.test_score:.1%} (baseline {run.baseline_score:.1%})")
