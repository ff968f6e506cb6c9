"""Classify small graphs in mini-batches, with a stack of filters and a pooling layer."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

import jacobiconv_fast as jf


def generate_graph(label):
    """Two colours of node. Edges mostly join equal colours in class 0, and unequal in class 1."""
    colors = torch.randint(2, (int(torch.randint(15, 30, ())),))
    is_favored = (colors[:, None] != colors) == bool(label)
    adjacency = (torch.rand(is_favored.shape) < torch.where(is_favored, 0.25, 0.1)).triu(1)
    edge_index = (adjacency | adjacency.T).nonzero().T
    return Data(F.one_hot(colors, 2).float(), edge_index, y=torch.tensor([label]))


class Net(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        # With init="identity" each filter starts with a gain of 1, so a stack keeps its scale.
        self.conv1 = jf.JacobiConv(2, width, K=3, init="identity")
        self.conv2 = jf.JacobiConv(width, width, K=3, init="identity")
        self.lin = torch.nn.Linear(width, 2)

    def forward(self, batch):
        # A mini-batch is one graph with many components, so each filter is one kernel launch.
        hidden = self.conv1(batch.x, batch.edge_index).relu()
        hidden = self.conv2(hidden, batch.edge_index).relu()
        return self.lin(global_mean_pool(hidden, batch.batch))


torch.manual_seed(0)
graphs = [generate_graph(index % 2) for index in range(500)]
train_loader = DataLoader(graphs[:400], batch_size=32, shuffle=True)
(test_batch,) = DataLoader(graphs[400:], batch_size=100)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(10):
    for batch in train_loader:
        loss = F.cross_entropy(model(batch), batch.y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

model.eval()
with torch.no_grad():
    accuracy = (model(test_batch).argmax(1) == test_batch.y).float().mean().item()
print(f"test accuracy: {accuracy:.1%}")
