"""PyTorch's tensors in the halves of dispatch and combine."""

import pytest
import tenon

from ranks import Cases
from test_ep import HIDDEN, draw, make

torch = pytest.importorskip("torch")
cases = Cases(size=3)


def tensors(rank):
    tokens, ids, weights = map(torch.from_numpy, draw(rank))
    return tokens.bfloat16(), ids, weights


@cases.each(False, True)
def halves_give_the_tensors_that_whole_calls_do(world, fp8):
    exchange, inputs = make(world, torch.bfloat16), tensors(world.rank)
    whole, _ = exchange.dispatch(*inputs, fp8=fp8)
    rows, handle = exchange.send_dispatch(*inputs, fp8=fp8).receive()
    assert rows.values.dtype == (torch.float8_e4m3fn if fp8 else torch.bfloat16)
    assert torch.equal(rows.values.float(), whole.values.float())
    assert torch.equal(rows.scales, whole.scales) if fp8 else rows.scales is None

    results = torch.rand(handle.rows, HIDDEN, dtype=torch.bfloat16)
    output = exchange.send_combine(handle, results).receive()
    assert output.dtype == torch.bfloat16 and not output.requires_grad
    assert torch.equal(output, exchange.combine(handle, results))


@cases.each("tokens", "weights")
def a_backward_pass_through_the_halves_raises(world, tracked):
    exchange, (tokens, ids, weights) = make(world, torch.bfloat16), tensors(world.rank)
    {"tokens": tokens, "weights": weights}[tracked].requires_grad_()
    rows, handle = exchange.send_dispatch(tokens, ids, weights).receive()
    assert rows.weights.requires_grad == (tracked == "weights")
    for result in rows.values, exchange.send_combine(handle, rows.values).receive():
        with pytest.raises(tenon.InvalidArgumentError, match=r"tenon\.torch\.ep"):
            result.sum().backward()
    with torch.no_grad():
        assert not exchange.send_dispatch(tokens, ids, weights).receive()[0].values.requires_grad


test_on_three_ranks = cases.test()
