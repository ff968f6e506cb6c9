"""Recommend items to users with LightGCN, trained with the BPR loss."""

import torch

import jacobiconv_fast as jf

USER_COUNT, ITEM_COUNT, TOP_K = 600, 400, 20

# Each user interacts with 16 items that are close in a latent space. One is held out.
torch.manual_seed(0)
affinity = torch.randn(USER_COUNT, 4) @ torch.randn(4, ITEM_COUNT)
history = torch.multinomial((1.5 * affinity).softmax(1), 16)
history = history[:, torch.randperm(16)]
test_items, train_items = history[:, :1], history[:, 1:]
users, items = torch.arange(USER_COUNT).repeat_interleave(15), train_items.flatten()

# The graph numbers the users first, so item i is node USER_COUNT + i.
graph = jf.Graph.from_bipartite(torch.stack([users, items]), (USER_COUNT, ITEM_COUNT))
model = jf.LightGCN(USER_COUNT + ITEM_COUNT, embedding_dim=32, num_layers=3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(100):
    negative_items = torch.randint_like(items, ITEM_COUNT)
    pairs = torch.stack([users.repeat(2), USER_COUNT + torch.cat([items, negative_items])])
    positive_scores, negative_scores = model(graph, pairs).chunk(2)  # one launch for all layers
    loss = model.recommendation_loss(positive_scores, negative_scores)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def compute_recall(scores):
    """Return the fraction of held-out items among each user's `TOP_K` best unseen items."""
    top_items = scores.scatter(1, train_items, -torch.inf).topk(TOP_K).indices
    return (top_items == test_items).any(1).float().mean().item()


with torch.no_grad():
    user_embeddings, item_embeddings = model.get_embedding(graph).split([USER_COUNT, ITEM_COUNT])
recall = compute_recall(user_embeddings @ item_embeddings.T)
popularity = torch.bincount(items, minlength=ITEM_COUNT).float().expand(USER_COUNT, -1)
baseline_recall = compute_recall(popularity)
print(f"recall@{TOP_K}: {recall:.1%} (the most popular items: {baseline_recall:.1%})")
