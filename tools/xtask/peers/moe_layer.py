"""Times zentorch's fused expert layer, on the routing of `tenon bench moe-layer`.

Usage: python moe_layer.py f32|bf16 EXPERTS HIDDEN INNER TOP_K THREADS TOKENS...
"""

import argparse

import torch
from torch import Tensor

from grouped_gemm import CALLS, DTYPES, check, load_zentorch, time_on_cpu


def route(seed: int, tokens: int, experts: int, top_k: int) -> Tensor:
    """The same picks as in cli/src/bench/layer/routing.rs."""
    state, shuffled, ids = seed, list(range(experts)), []
    for _ in range(tokens):
        for k in range(top_k):
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            other = k + (state >> 33) % (experts - k)
            shuffled[k], shuffled[other] = shuffled[other], shuffled[k]
        ids.append(shuffled[:top_k])
    return torch.tensor(ids, dtype=torch.int32)


class Layer:
    """Experts that are multiples of one random expert, which are quick to make and to check."""

    def __init__(self, dtype: torch.dtype, experts: int, hidden: int, inner: int) -> None:
        self.factors = torch.linspace(0.5, 1, experts, dtype=dtype)
        self.one_up = torch.empty(2 * inner, hidden, dtype=dtype).uniform_(-1, 1)
        self.one_down = torch.empty(hidden, inner, dtype=dtype).uniform_(-1, 1)
        self.up = self.factors[:, None, None] * self.one_up
        self.down = self.factors[:, None, None] * self.one_down

    def time(self, routings: list[Tensor]) -> float:
        """Returns the median microseconds of a call. Each call takes the next routing."""
        (tokens, top_k), hidden = routings[0].shape, self.one_up.shape[1]
        x = (torch.empty(tokens, hidden).uniform_(-3, 3) / hidden**0.5).to(self.up.dtype)
        weights, y, used = torch.rand(tokens, top_k), torch.empty_like(x), []

        def call(number: int) -> None:
            used.append(routings[number])
            torch.ops.zentorch.zentorch_fused_moe(
                y.zero_(), x, self.up, self.down, None, None, weights, used[-1], False, "silu"
            )

        microseconds = time_on_cpu(call)
        check(y[-1], self.reference(x[-1], used[-1][-1], weights[-1]))
        return microseconds

    def reference(self, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        factors = self.factors[ids].float()
        gate, up = torch.outer(factors, self.one_up.float() @ token.float()).chunk(2, dim=1)
        return self.one_down.float() @ ((weights * factors) @ (gate * gate.sigmoid() * up))


def main() -> None:
    """Prints "tokens microseconds" for each number of tokens."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=DTYPES)
    for name in ("experts", "hidden", "inner", "top_k", "threads"):
        parser.add_argument(name, type=int)
    parser.add_argument("tokens", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    load_zentorch(DTYPES[args.dtype])
    layer = Layer(DTYPES[args.dtype], args.experts, args.hidden, args.inner)
    # zentorch packs an expert when it first uses it, so use them all before any time counts.
    every = torch.arange(args.experts * args.top_k, dtype=torch.int32) % args.experts
    layer.time([every.view(-1, args.top_k)] * (1 + CALLS))
    for tokens in args.tokens:
        routings = [route(call, tokens, args.experts, args.top_k) for call in range(1 + CALLS)]
        print(tokens, f"{layer.time(routings):.3f}", flush=True)


if __name__ == "__main__":
    main()
