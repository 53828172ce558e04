"""The ranks of test_moe.py. Each writes what became of every check to a given folder."""

import json
import sys
import traceback
from pathlib import Path

import pytest
import tenon
import torch
from tenon.ep import Exchange
from tenon.torch import ep
from torch.utils.checkpoint import checkpoint

HIDDEN, EXPERTS, TOP_K, LAYERS = 12, 7, 3, 2


def route(tokens, router):
    weights, ids = (tokens.to(router.dtype) @ router).softmax(1).topk(TOP_K)
    # The last expert gets no rows, some tokens get no expert, and some get one twice.
    ids = ids.masked_fill(ids == EXPERTS - 1, -1)
    ids[2::5] = -1
    ids[1::5, 1] = ids[1::5, 0]
    return ids, weights


def dense_layer(tokens, router, experts):
    ids, weights = route(tokens, router)
    results = torch.einsum("th,tkhn->tkn", tokens.relu(), experts[ids]).tanh()
    return (results * (weights * (ids >= 0))[..., None]).sum(1)


def parallel_layer(exchange, tokens, router, experts):
    rows, handle = ep.dispatch(exchange, tokens, *route(tokens, router))
    values = rows.values.relu_()
    # Padding must not reach any gradient, and a rank with no rows computes nothing.
    results = torch.full(values.shape, torch.nan, dtype=values.dtype)
    for place, expert in enumerate(exchange.local_experts):
        start, count = int(rows.offsets[place]), int(rows.counts[place])
        if count:
            results[start : start + count] = (
                values[start : start + count] @ experts[expert]
            ).tanh()
    return ep.combine(exchange, handle, results)


def make_exchange(world, dtype=torch.float32, **settings):
    shape = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": 20}
    return Exchange(world, **shape, dtype=dtype, **settings)


def draw(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 2


def compare(
    world,
    counts=(20, 9, 14),
    frozen=None,
    wrap=None,
    layers=LAYERS,
    dtype=torch.float32,
    **settings,
):
    """Runs layers over one exchange, and the same layers over all ranks' tokens in this process.

    Nothing requires a gradient on the rank that is `frozen`, which must hold no expert in use.
    """
    me, exchange = world.rank, make_exchange(world, dtype, **settings)
    leaves = [
        draw(sum(counts), HIDDEN, seed=1).to(dtype),
        draw(layers, HIDDEN, EXPERTS, seed=2),
        draw(layers, EXPERTS, HIDDEN, HIDDEN, seed=3).to(dtype),
    ]
    slope, own = draw(HIDDEN, sum(counts), seed=4).T, slice(sum(counts[:me]), sum(counts[: me + 1]))

    def run(layer, tokens, routers, experts):
        for index in range(layers):
            tokens = tokens + layer(tokens, routers[index], experts[index])
        return tokens

    dense, spans = [leaf.double().requires_grad_() for leaf in leaves], list(counts)
    # Each rank's tokens have their own copy of the routers, whose gradients are then its own.
    copies = [dense[1] if rank == me else dense[1].detach() for rank in range(world.size)]
    pieces = zip(dense[0].split(spans), copies, strict=True)
    expected = torch.cat(
        [run(dense_layer, tokens, routers, dense[2]) for tokens, routers in pieces]
    )
    (expected * slope).sum().backward()

    def layer(*arguments):
        return (wrap or (lambda f, *rest: f(*rest)))(parallel_layer, exchange, *arguments)

    mine = [leaf.clone().requires_grad_(me != frozen) for leaf in (leaves[0][own], *leaves[1:])]
    output = run(layer, *mine)
    (output * slope[own]).sum().backward()

    experts = torch.zeros_like(leaves[2]) if mine[2].grad is None else mine[2].grad
    world.all_reduce(experts)
    pairs = [(output, expected[own]), (experts, dense[2].grad)]
    if me != frozen:
        pairs += [(mine[0].grad, dense[0].grad[own]), (mine[1].grad, dense[1].grad)]
    for found, wanted in pairs:
        largest = wanted.abs().max().item() if counts[me] else 1
        assert largest > 0.1
        error = largest * (1e-5 if dtype == torch.float32 else 0.03)
        torch.testing.assert_close(found.double(), wanted, atol=error, rtol=0)


def skip_a_layer(world, mode):
    exchange = make_exchange(world, mode=mode)
    inputs = draw(5, HIDDEN, seed=1), draw(HIDDEN, EXPERTS, seed=2), torch.ones(EXPERTS, 12, 12)
    first, second = (parallel_layer(exchange, *inputs).sum() for _ in range(2))
    world.barrier()
    with pytest.raises(tenon.MismatchError, match="dispatch_again"):
        (second if world.rank == 1 else first + second).backward()


def pass_a_list(world, mode):
    exchange = make_exchange(world, mode=mode)
    ids = [[0, 1, 2]] if world.rank == 1 else torch.tensor([[0, 1, 2]])
    with pytest.raises(tenon.InvalidArgumentError, match=r"rank 1.*`ids` must be a tensor"):
        ep.dispatch(exchange, torch.ones(1, HIDDEN), ids, torch.ones(1, TOP_K))


def dispatch_tensors_in_fp8(world, mode):
    exchange = make_exchange(world, torch.bfloat16, mode=mode)
    tokens, ids = draw(7, HIDDEN, seed=world.rank).bfloat16(), torch.arange(21).view(7, 3) % EXPERTS
    plain, handle = exchange.dispatch(tokens, ids, torch.ones(7, TOP_K))
    rows = exchange.dispatch_again(handle, tokens, fp8=True)
    assert (plain.values.dtype, rows.values.dtype) == (torch.bfloat16, torch.float8_e4m3fn)
    found = rows.values.float() * rows.scales
    torch.testing.assert_close(found, plain.values.float(), rtol=1 / 16, atol=1e-4)


def train_through_the_plain_calls(world, mode):
    exchange, ids = make_exchange(world, mode=mode), torch.arange(21).view(7, 3) % EXPERTS
    tokens, weights = torch.ones(7, HIDDEN), torch.ones(7, TOP_K)
    _, plain = exchange.dispatch(tokens, ids, weights)
    weights.requires_grad_()
    rows, handle = exchange.dispatch(tokens, ids, weights)
    outputs = [exchange.combine(handle, rows.values), exchange.combine_scalars(plain, rows.weights)]
    outputs.append(exchange.dispatch_again(plain, tokens.requires_grad_()).values)
    for output in outputs:
        with pytest.raises(tenon.InvalidArgumentError, match=r"use tenon\.torch\.ep"):
            output.sum().backward()


def reuse_memory(world, mode):
    exchange, ids = make_exchange(world, mode=mode), torch.arange(21).view(7, 3) % EXPERTS

    def step(value):
        tokens = torch.full((7, HIDDEN), value, requires_grad=True)
        rows, handle = ep.dispatch(exchange, tokens, ids, torch.ones(7, TOP_K))
        ep.combine(exchange, handle, rows.values).sum().backward()
        assert (tokens.grad == TOP_K).all()
        return rows.values.detach()[1:]

    kept = step(1.0)
    addresses = {step(2.0).data_ptr() for _ in range(20)}
    assert len(addresses) <= 3 and (kept == 1).all()


def recompute(reentrant):
    return lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant)


IDLE = [[0, 1, 2], [6], [3, 4, 5]]
CHECKS = {
    "plain": compare,
    "padding and rounds": lambda w, **s: compare(w, alignment=4, chunk=3, **s),
    "replicas": lambda w, **s: compare(w, placement=[[0, 1, 2], [3, 0, 4], [5, 6, 0, 1]], **s),
    "a rank with no tokens": lambda w, **s: compare(w, counts=(20, 0, 14), **s),
    "a rank with no rows": lambda w, **s: compare(w, placement=IDLE, **s),
    "a rank that needs no gradient": lambda w, **s: compare(w, frozen=1, placement=IDLE, **s),
    "checkpoints": lambda w, **s: compare(w, wrap=recompute(False), placement=IDLE, **s),
    "reentrant checkpoints": lambda w, **s: compare(w, wrap=recompute(True), placement=IDLE, **s),
    "bfloat16": lambda w, **s: compare(w, dtype=torch.bfloat16, layers=1, **s),
    "tensors in FP8": dispatch_tensors_in_fp8,
    "no gradient is left out in silence": train_through_the_plain_calls,
    "memory is reused": reuse_memory,
    "a rank that skips a layer": skip_a_layer,
    "a bad argument": pass_a_list,
}
MODES = ["throughput", "low-latency"]

if __name__ == "__main__":
    outcomes = {}
    with tenon.connect(timeout=60) as world:
        for name, check in CHECKS.items():
            for mode in MODES:
                try:
                    check(world.duplicate(), mode=mode)
                    outcomes[f"{name}, {mode}"] = None
                except BaseException:
                    outcomes[f"{name}, {mode}"] = traceback.format_exc()
        Path(sys.argv[1], f"{world.rank}.json").write_text(json.dumps(outcomes))
