"""Grouped GEMM and the fused layer on arrays with DLPack or `__cuda_array_interface__`, on the
stand-in. The CPU says what they should give."""

from functools import partial

import numpy as np
import pytest
import tenon
from tenon import gemm, moe
from tenon.ep import Exchange

import ranks
import stand_in
from stand_in import DLPackArray, Graph, InterfaceArray, counted, download, held_up

pytestmark = pytest.mark.usefixtures("on_the_stand_in")
alone, together = ranks.Cases(size=1), ranks.Cases(size=2)
KINDS = {"interface": InterfaceArray, "dlpack": DLPackArray}
SHAPE = {"hidden": 32, "experts": 4, "top_k": 2, "max_tokens": 6, "dtype": "float16"}


def integers(seed, *shape):
    """Their products and sums are exact in every type."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def int32(values):
    return np.array(values, np.int32)


X, W = integers(0, 6, 16), integers(1, 2, 8, 16)
UP, DOWN, BIAS = integers(2, 4, 32, 32) / 8, integers(3, 4, 32, 16) / 8, integers(4, 4, 32)


def picks(seed):
    random = np.random.default_rng(seed)
    return integers(seed, 5, 32), random.integers(-1, 4, (5, 2)), random.random((5, 2), np.float32)


def assert_close(got, expected, tolerance=0.01):
    np.testing.assert_allclose(download(got), expected, rtol=tolerance, atol=tolerance)


@alone.add
def a_first_call_is_refused_in_a_capture_and_harms_nothing(_):
    stream = stand_in.new_stream()
    on_gpu = partial(InterfaceArray, stream=stream)
    experts, inputs = moe.Experts(on_gpu(UP), on_gpu(DOWN)), list(map(on_gpu, picks(0)))
    multiply = partial(gemm.grouped, on_gpu(X), on_gpu(W), offsets=on_gpu(int32([0, 2, 6])))
    with Graph(stream):
        for call in multiply, partial(experts, *inputs):
            with pytest.raises(tenon.InvalidArgumentError, match="before the capture"):
                call()
    assert_close(multiply(), gemm.grouped(X, W, offsets=[0, 2, 6]))


@alone.each(*KINDS)
def grouped_takes_every_layout(_, kind):
    on_gpu = KINDS[kind]
    for x, sizes in [
        (X, {"offsets": [0, 2, 6]}),
        (X, {"offsets": [0, 4, 6], "counts": [1, 2]}),
        (X.reshape(2, 3, 16), {"counts": [3, 1]}),
    ]:
        expected = gemm.grouped(x, W, **sizes).tolist()
        # With lists, cuBLAS multiplies.
        for placed in {name: on_gpu(int32(values)) for name, values in sizes.items()}, sizes:
            assert download(gemm.grouped(on_gpu(x), on_gpu(W), **placed)).tolist() == expected
    x, weights = (on_gpu(values, bfloat16=True) for values in (X, W))
    out = on_gpu(np.ones((6, 8)), bfloat16=True)
    counts = {"offsets": on_gpu(int32([0, 2, 6])), "counts": on_gpu(int32([2, 0]))}
    assert gemm.grouped(x, weights, **counts, out=out) is out
    assert out.read().tolist() == [*(X[:2] @ W[0].T).tolist(), *[[1] * 8] * 4]


@alone.each(*KINDS)
def grouped_takes_rows_and_weights_in_fp8(_, kind):
    on_gpu, quantised = KINDS[kind], gemm.quantise(W, "fp8")
    weights = gemm.QuantisedWeights.fp8(on_gpu(quantised.values), on_gpu(quantised.scales))
    # These bytes are 1, 2 and -1 in FP8.
    codes = np.random.default_rng(0).choice(np.array([0x38, 0x40, 0xB8], np.uint8), (6, 16))
    scales, offsets = np.full((6, 1), 0.5, np.float32), int32([0, 2, 6])
    expected = gemm.grouped(codes, W, offsets=offsets, scales=scales)
    multiply = partial(gemm.grouped, on_gpu(codes), offsets=on_gpu(offsets), scales=on_gpu(scales))
    for matrices, dtype in [(weights, "bfloat16"), (on_gpu(W), "float16")]:
        result = multiply(matrices)
        assert result.dtype == dtype
        assert_close(result, expected)


@alone.add
def the_multiprocessors_can_be_capped(_):
    x, weights, offsets = map(InterfaceArray, (X, W, int32([0, 2, 6])))
    experts = moe.Experts(InterfaceArray(UP), InterfaceArray(DOWN))
    for call in [
        partial(gemm.grouped, x, weights, offsets=offsets),
        partial(experts, *map(InterfaceArray, picks(0))),
    ]:
        assert stand_in.largest_grid(call) > 1
        assert stand_in.largest_grid(partial(call, multiprocessors=1)) == 1


@alone.add
def the_gpu_finds_wrong_offsets_and_ids(_):
    download(gemm.grouped(*map(InterfaceArray, (X, W)), offsets=InterfaceArray(int32([0, 7, 6]))))
    with pytest.raises(tenon.InvalidArgumentError, match="offset"):
        gemm.check()
    tokens, ids, weights = picks(0)
    experts = moe.Experts(InterfaceArray(UP), InterfaceArray(DOWN))
    download(experts(*map(InterfaceArray, (tokens, ids + 9, weights))))
    with pytest.raises(tenon.InvalidArgumentError, match="id"):
        moe.check()
    gemm.check()
    moe.check()


@alone.add
def bad_arguments_are_named(_):
    x, weights, offsets = map(InterfaceArray, (X, W, int32([0, 2, 6])))
    grouped, int8 = partial(gemm.grouped, offsets=offsets), gemm.quantise(W, "int8")
    for problem, call in {
        "`weights` is in the host's memory": lambda: grouped(x, W),
        "`weights` is on GPU 1": lambda: grouped(x, InterfaceArray(W, gpu=1)),
        "`weights` is on a GPU": lambda: gemm.grouped(X, weights, offsets=[0, 2, 6]),
        "`offsets` holds int64": lambda: grouped(x, weights, offsets=InterfaceArray([0, 2, 6])),
        "`stream` is for": lambda: gemm.grouped(X, W, offsets=[0, 2, 6], stream=1),
        "`multiprocessors`": lambda: grouped(x, weights, multiprocessors=0),
        "only the CPU": lambda: gemm.QuantisedWeights.int8(
            InterfaceArray(int8.values), InterfaceArray(int8.scales)
        ),
        "`logits` is on a GPU": lambda: moe.route(x, 2),
        "`up` is in the host's": lambda: moe.Experts(UP, DOWN)(*map(InterfaceArray, picks(0))),
    }.items():
        with pytest.raises(tenon.InvalidArgumentError, match=problem):
            call()


@alone.each(*KINDS)
def experts_give_the_cpus_result(_, kind):
    def run(place):
        biases = {"up_bias": place(BIAS), "down_bias": place(BIAS)}
        experts = moe.Experts(place(UP), place(DOWN), "gelu", "interleaved", **biases)
        return experts(*map(place, picks(0)))

    assert_close(run(KINDS[kind]), run(np.asarray))


@together.each(False, True)
def a_layer_over_an_exchange_is_captured_and_replayed(group, fp8):
    stream = stand_in.new_stream()
    on_gpu = partial(InterfaceArray, stream=stream)
    gpu, host = (Exchange(group, **SHAPE, mode="low-latency", device=at) for at in (0, None))
    up, down = UP[gpu.local_experts], DOWN[gpu.local_experts]
    inputs = list(map(on_gpu, picks(group.rank)))
    layer = partial(moe.Experts(on_gpu(up), on_gpu(down)), *inputs, gpu, fp8)
    with Graph(stream), pytest.raises(tenon.InvalidArgumentError, match="before the capture"):
        layer()
    download(layer())
    gpu.check()
    with held_up(stream), counted() as calls:
        layer()
    assert calls.keys() == {"launches"}, calls
    with Graph(stream) as graph:
        output = layer()
    for turn in range(5):
        fresh = picks(group.rank + 2 * turn)
        for array, values in zip(inputs, fresh, strict=True):
            array.write(values)
        graph.replay()
        assert_close(output, moe.Experts(up, down)(*fresh, host, fp8))
    gpu.check()


@together.add
def a_bad_argument_of_a_layer_is_named_on_every_rank(group):
    exchange = Exchange(group, **SHAPE, mode="low-latency", device=0)
    place = np.asarray if group.rank == 0 else InterfaceArray
    experts = moe.Experts(place(UP[:2]), place(DOWN[:2]))
    with pytest.raises(tenon.InvalidArgumentError, match="`up` is in the host's memory"):
        download(experts(*map(InterfaceArray, picks(0)), exchange))
        exchange.check()


test_on_one_rank = alone.test()
test_on_two_ranks = together.test()
