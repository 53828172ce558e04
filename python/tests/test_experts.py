"""The fused layer and the router, against a loop over the experts in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tenon
import torch
from tenon import gemm
from tenon.moe import Experts, route
from torch.nn import functional

from ranks import Cases

EXPERTS, HIDDEN, INNER, TOP_K = 6, 37, 21, 3
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": lambda values: functional.gelu(values, approximate="tanh"),
    "relu2": lambda values: values.relu() ** 2,
}
KINDS = [
    *((activation, "halves") for activation in FUNCTIONS),
    ("silu", "interleaved"),
    ("relu2", "none"),
    ("clamped-swiglu", "interleaved"),
]


def arrays(gate="halves", tokens=9, seed=0):
    """Some picks are of no expert, and none is of expert 1."""
    torch.manual_seed(0)
    rows = INNER if gate == "none" else 2 * INNER
    parts = {
        "up": torch.randn(EXPERTS, rows, HIDDEN) / 4,
        "down": torch.randn(EXPERTS, HIDDEN, INNER) / 4,
        "up_bias": torch.randn(EXPERTS, rows),
        "down_bias": torch.randn(EXPERTS, HIDDEN),
    }
    torch.manual_seed(seed)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    inputs = torch.randn(tokens, HIDDEN), ids.where(ids != 1, -1), torch.rand(tokens, TOP_K)
    return parts, inputs


def reference(parts, tokens, ids, weights, activation="silu", gate="halves"):
    up, down, up_bias, down_bias = (part.double() for part in parts.values())
    output = 0
    for expert in range(EXPERTS):
        both = tokens.double() @ up[expert].T + up_bias[expert]
        a, b = (both[:, ::2], both[:, 1::2]) if gate == "interleaved" else both.tensor_split(2, 1)
        if activation == "clamped-swiglu":
            inner = a.clamp(max=2) * torch.sigmoid(1.5 * a.clamp(max=2)) * (b.clamp(-2, 2) + 1)
        else:
            inner = FUNCTIONS[activation](both) if gate == "none" else FUNCTIONS[activation](a) * b
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        output = output + share * (inner @ down[expert].T + down_bias[expert])
    return output


def assert_near(found, expected, error=1e-5):
    assert found.shape == expected.shape
    assert (torch.as_tensor(found) - expected).norm() <= error * expected.norm()


def gradients(output, operands):
    loss = (output * torch.arange(HIDDEN).cos()).sum()
    return torch.autograd.grad(loss, operands)


@pytest.mark.parametrize("tokens", [0, 1, 9])
@pytest.mark.parametrize(("activation", "gate"), KINDS)
def test_each_kind_matches_the_reference_forward_and_backward(activation, gate, tokens):
    parts, inputs = arrays(gate, tokens)
    experts = Experts(**parts, activation=activation, gate=gate, alpha=1.5, limit=2)
    assert_near(experts(*inputs), reference(parts, *inputs, activation, gate))

    operands = [operand.requires_grad_() for operand in (*parts.values(), *inputs[::2])]
    outputs = experts(*inputs), reference(parts, *inputs, activation, gate)
    assert_near(*outputs)
    for found, expected in zip(*(gradients(output, operands) for output in outputs), strict=True):
        assert_near(found, expected)


def test_numpy_arrays_and_out():
    parts, inputs = arrays()
    experts = Experts(**{name: part.numpy() for name, part in parts.items()})
    given = [array.numpy() for array in inputs]
    output, out = experts(*given), np.ones((9, HIDDEN), np.float32)
    assert_near(output, reference(parts, *inputs))
    assert experts(*given, out=out) is out and (out == output).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", [None, "fp8", "int8", "mxfp4"])
def test_weights_may_have_any_form(format, dtype):
    parts, (tokens, ids, weights) = arrays()
    parts, tokens = {name: part.to(dtype) for name, part in parts.items()}, tokens.to(dtype)
    up, down = parts["up"].mT.contiguous().mT, parts["down"]
    if format:
        up, down = gemm.quantise(up, format), gemm.quantise(down, format)
        parts |= {"up": up.dequantise(), "down": down.dequantise()}
    experts = Experts(**parts | {"up": up, "down": gemm.PackedWeights(down, dtype)})
    assert_near(experts(tokens, ids.int(), weights), reference(parts, tokens, ids, weights), 0.01)
    tokens.requires_grad_()
    outputs = experts(tokens, ids, weights), reference(parts, tokens, ids, weights)
    assert_near(*(gradients(output, tokens)[0] for output in outputs), 0.02)


def test_each_call_reads_the_weights_as_they_are_then():
    parts, inputs = arrays()
    parts["up"] = parts["up"].mT.contiguous().mT
    experts = Experts(**parts)
    for part in parts.values():
        part.data = 2 * part
    assert_near(experts(*inputs), reference(parts, *inputs))


def test_threads_may_share_experts():
    experts, batches = Experts(**arrays()[0]), [arrays(tokens=n, seed=n)[1] for n in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda inputs: experts(*inputs), batches))
    assert all(map(torch.equal, outputs, (experts(*inputs) for inputs in batches)))


PARTS, (TOKENS, IDS, WEIGHTS) = arrays()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"activation": "swish"}, "`activation`.*silu"),
        ({"gate": "thirds"}, "`gate`.*halves"),
        ({"gate": "none"}, "`down`|`up`"),
        ({"activation": "clamped-swiglu", "limit": "7"}, "`limit`"),
        ({"up": PARTS["up"][0]}, "`up` has shape"),
        ({"down": PARTS["down"].mT}, "`down`"),
        ({"down": PARTS["down"].half()}, "`down` is for float16"),
        ({"up_bias": PARTS["up_bias"].T.contiguous()}, "`up_bias` has shape"),
        ({"down_bias": PARTS["down_bias"].double()}, "`down_bias` holds float64"),
    ],
)
def test_a_bad_part_is_named(change, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        Experts(**PARTS | change)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokens": TOKENS[:, :5]}, "`tokens` has shape"),
        ({"tokens": TOKENS.half()}, "float16.*give them one type"),
        ({"ids": IDS + 2}, "`ids`"),
        ({"ids": IDS - 1}, "`ids`"),
        ({"ids": IDS + 2**32}, "`ids`"),
        ({"ids": IDS.float()}, "`ids` holds float32"),
        ({"weights": WEIGHTS[:, :2]}, "`weights` has shape"),
        ({"out": TOKENS}, "`out` overlaps"),
        ({"out": TOKENS[1:]}, "`out` has shape"),
        ({"fp8": True}, "needs an `exchange`"),
        ({"exchange": 1}, "`exchange`"),
    ],
)
def test_a_bad_argument_is_named(change, words, trains):
    experts = Experts(**PARTS | {"up": PARTS["up"].detach().requires_grad_(trains)})
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        experts(**{"tokens": TOKENS, "ids": IDS, "weights": WEIGHTS, **change})


def test_out_has_no_gradient():
    output = Experts(**PARTS)(TOKENS.clone().requires_grad_(), IDS, WEIGHTS, out=TOKENS.clone())
    with pytest.raises(tenon.InvalidArgumentError, match="has no gradient"):
        output.sum().backward()


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_router_matches_topk_forward_and_backward(score, normalise):
    torch.manual_seed(0)
    logits = torch.randn(9, 12, requires_grad=True)
    expected, expected_ids = (logits.softmax(1) if score == "softmax" else logits.sigmoid()).topk(3)
    expected = 2.5 * (expected / expected.sum(1, keepdim=True) if normalise else expected)
    for given in logits.detach().numpy(), logits:
        ids, weights = route(given, 3, score, normalise=normalise, scale=2.5)
        assert ids.tolist() == expected_ids.tolist()
        assert_near(weights, expected)
    assert_near(*(torch.autograd.grad(w[:, 0].sum(), logits)[0] for w in (weights, expected)))


def test_a_bias_and_groups_change_the_picks_and_not_their_weights():
    logits = torch.tensor([[3.0, -9, -9, 1, 1.5, 0.5]])
    bias = torch.tensor([0, 0, 0, 0, 0, 0.5])
    ids, weights = route(logits, 2, "sigmoid", normalise=False, bias=bias, groups=2, top_groups=1)
    assert ids.tolist() == [[5, 4]]
    assert_near(weights, logits[:, [5, 4]].sigmoid())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"top_k": 38}, "`top_k`"),
        ({"top_k": 1.5}, "`top_k`"),
        ({"score": "max"}, "`score`"),
        ({"bias": torch.ones(3)}, "`bias` has shape"),
        ({"groups": 2}, "`top_groups`"),
        ({"groups": 2, "top_groups": 1}, "groups"),
        ({"logits": IDS}, "`logits` holds int64"),
    ],
)
def test_a_bad_argument_of_the_router_is_named(change, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        route(**{"logits": TOKENS, "top_k": 2, **change})


cases = Cases(size=3)


def spread(group, **settings):
    """An exchange, all the experts' parts, and this rank's experts. Rank 1 has no tokens."""
    exchange = tenon.ep.Exchange(
        group,
        hidden=HIDDEN,
        experts=EXPERTS,
        top_k=TOP_K,
        max_tokens=9,
        dtype="float32",
        **settings,
    )
    parts, inputs = arrays(tokens=[9, 0, 4][group.rank], seed=group.rank)
    own = {name: part[exchange.local_experts] for name, part in parts.items()}
    return exchange, parts, own, inputs


@cases.each("throughput", "low-latency")
def experts_over_an_exchange_match_the_reference(group, mode):
    exchange, parts, own, inputs = spread(group, mode=mode, alignment=4)
    experts = Experts(**own)
    assert_near(experts(*inputs, exchange), reference(parts, *inputs))
    assert_near(experts(*inputs, exchange, fp8=True), reference(parts, *inputs), 0.1)

    for operand in (*own.values(), *parts.values(), *inputs[::2]):
        operand.requires_grad_()
    found = gradients(experts(*inputs, exchange), [*inputs[::2], *own.values()])
    expected = list(gradients(reference(parts, *inputs), [*inputs[::2], *parts.values()]))
    for index in range(2, 6):
        group.all_reduce(total := expected[index].contiguous())
        expected[index] = total[exchange.local_experts]
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


@cases.each("shape", "type", "id")
def one_ranks_bad_argument_fails_all(group, fault):
    exchange, _, own, (tokens, ids, weights) = spread(group)
    if group.rank == 0:
        tokens = {"shape": tokens[:, 1:], "type": tokens.half()}.get(fault, tokens)
        ids = ids + EXPERTS if fault == "id" else ids
    with pytest.raises(tenon.Error, match=r"`tokens`|id"):
        Experts(**own)(tokens, ids, weights, exchange)


test_on_three_ranks = cases.test()
