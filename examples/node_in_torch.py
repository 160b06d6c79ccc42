"""Train the paper's network as a plain torch module with a custom loss: here, the 90% quantile loss."""

import torch

from autonode.node import NodeNetwork

torch.manual_seed(0)
rows = torch.randn(4096, 4)
target = rows[:, 0] * rows[:, 1] + 0.3 * torch.randn(4096)

network = NodeNetwork(in_features=4, out_features=1, layers=2, trees=32, depth=4, tree_dim=2)
network.initialize(rows[:1024])
optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
for _ in range(400):
    batch = torch.randint(len(rows), (256,))
    residual = target[batch] - network(rows[batch])[:, 0]
    optimizer.zero_grad()
    torch.maximum(0.9 * residual, -0.1 * residual).mean().backward()
    optimizer.step()

print(f"Rows below the predicted quantile: {(target < network(rows)[:, 0]).float().mean():.0%}")
