"""Trains a small model with DistributedDataParallel, over Tenon.

Usage: torchrun --standalone --nproc-per-node 2 ddp.py
"""

import tenon.torch  # noqa: F401  (registers the back end)
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("tenon")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    for step in range(101):
        # Each rank draws its own batch, and the backward pass averages the gradients.
        inputs = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step % 20 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean:.4f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
