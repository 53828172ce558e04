"""Trains a mixture-of-experts layer whose experts are spread over the ranks.

torchrun --standalone --nproc-per-node 3 moe.py
"""

import tenon
import torch
from tenon.ep import Exchange
from tenon.moe import Experts, route
from torch import Tensor, nn

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS, STEPS = 32, 64, 8, 2, 128, 60


class MixtureOfExperts(nn.Module):
    """Every rank has a copy of the router, and some of the experts."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self.exchange = exchange
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        local = len(exchange.local_experts)
        self.up = nn.Parameter(torch.randn(local, 2 * INNER, HIDDEN) / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(local, HIDDEN, INNER) / INNER**0.5)
        self.experts = Experts(self.up, self.down, activation="gelu")

    def forward(self, tokens: Tensor) -> Tensor:
        ids, weights = route(self.router(tokens), TOP_K)
        return self.experts(tokens, ids, weights, self.exchange)


def main() -> None:
    with tenon.connect() as world:
        torch.manual_seed(world.rank)
        exchange = Exchange(
            world, hidden=HIDDEN, experts=EXPERTS, top_k=TOP_K, max_tokens=TOKENS, dtype="float32"
        )
        layer = MixtureOfExperts(exchange)
        world.broadcast(layer.router.weight.detach())
        optimiser = torch.optim.Adam(layer.parameters(), lr=0.01)

        for step in range(1, STEPS + 1):
            tokens = torch.randn(TOKENS, HIDDEN)
            loss = (layer(tokens) - tokens.flip(1).tanh()).square().mean() / world.size
            optimiser.zero_grad()
            loss.backward()
            # An expert has seen the tokens of all ranks, but a copy of the router only its own.
            assert layer.router.weight.grad is not None
            world.all_reduce(layer.router.weight.grad)
            optimiser.step()

            world.all_reduce(total := loss.detach())
            if world.rank == 0 and (step == 1 or step % 10 == 0):
                print(f"step {step}: loss {total:.4f}")


if __name__ == "__main__":
    main()
