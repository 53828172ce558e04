"""Dispatch and combine. Every rank draws the inputs of all, and so knows what must come."""

import gc
import os
import signal
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
import tenon
from tenon import gemm
from tenon.ep import Exchange, balanced_placement

import ranks

HIDDEN, EXPERTS, TOP_K, TOKENS = 200, 7, 3, (23, 0, 30)
SHAPE = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": 30}
MODES = ["throughput", "low-latency"]
CULPRIT = 2
cases = ranks.Cases(size=3)


def make(world, dtype=np.float32, **settings):
    return Exchange(world, **{**SHAPE, **settings}, dtype=dtype)


def draw(rank, dtype=np.float32, seed=0):
    random, count = np.random.default_rng([rank, seed]), TOKENS[rank]
    tokens = random.standard_normal((count, HIDDEN)).astype(dtype)
    ids = random.integers(-1, EXPERTS, (count, TOP_K), [np.int64, np.int32][rank // 2])
    return tokens, ids, random.random((count, TOP_K), np.float32)


def dequantise(rows):
    byte = rows.values.astype(int)
    exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
    size = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    return np.where(byte & 128, -size, size) * rows.scales.repeat(128, 1)[:, :HIDDEN]


def check_rows(exchange, rows, inputs, alignment=1):
    values, weights, counts, offsets = [inputs[0][0][:0]], [np.zeros(0, np.float32)], [], [0]
    for expert in exchange.local_experts:
        values += [tokens[np.nonzero(ids == expert)[0]] for tokens, ids, _ in inputs]
        weights += [shares[ids == expert] for _, ids, shares in inputs]
        counts.append(sum((ids == expert).sum() for _, ids, _ in inputs))
        padding = -counts[-1] % alignment
        values.append(np.zeros((padding, HIDDEN), inputs[0][0].dtype))
        weights.append(np.zeros(padding, np.float32))
        offsets.append(offsets[-1] + counts[-1] + padding)
    assert (rows.counts.tolist(), rows.offsets.tolist()) == (counts, offsets)
    np.testing.assert_array_equal(rows.weights, np.concatenate(weights), strict=True)
    if rows.scales is None:
        np.testing.assert_array_equal(rows.values, np.concatenate(values), strict=True)
    else:
        np.testing.assert_allclose(dequantise(rows), np.concatenate(values), rtol=1 / 16, atol=1e-4)


@cases.each(*MODES)
def a_layer_matches_numpy(world, mode, dtype=np.float32, alignment=1, **settings):
    exchange = make(world, dtype, mode=mode, alignment=alignment, **settings)
    assert exchange.mode == mode
    inputs = [draw(rank, dtype) for rank in range(world.size)]
    tokens, ids, weights = inputs[world.rank]
    rows, handle = exchange.dispatch(tokens, ids, weights)
    check_rows(exchange, rows, inputs, alignment)

    experts = (np.random.default_rng(1).standard_normal((EXPERTS, HIDDEN, HIDDEN)) / 14).astype(
        dtype
    )
    local = experts[exchange.local_experts]
    results = gemm.grouped(rows.values, local, offsets=rows.offsets, counts=rows.counts)
    terms = np.einsum("th,tknh->tkn", tokens, experts[ids], dtype=float) * (ids >= 0)[..., None]
    close = partial(np.testing.assert_allclose, atol=100 * np.finfo(dtype).eps / 4 + 1e-5)
    output = exchange.combine(handle, results)
    assert output.dtype == dtype
    close(output, (terms * weights[..., None]).sum(1))
    assert exchange.combine_unweighted(handle, results, out=output) is output
    close(output, terms.sum(1))
    np.testing.assert_array_equal(
        exchange.combine_scalars(handle, rows.weights), weights * (ids >= 0)
    )

    others = [(draw(rank, dtype, seed=1)[0], *rest) for rank, (_, *rest) in enumerate(inputs)]
    check_rows(exchange, exchange.dispatch_again(handle, others[world.rank][0]), others, alignment)


@cases.each(*MODES)
def settings_are_heeded(world, mode):
    placement = [[6, 0], [], [1, 5, 2, 4, 3]]
    assert make(world, placement=placement).local_experts == placement[world.rank]
    a_layer_matches_numpy(world, mode, np.float16, alignment=8, chunk=4, placement=placement)


@cases.each(*MODES)
def tokens_travel_in_fp8(world, mode):
    inputs = [draw(rank) for rank in range(world.size)]
    for powers in False, True:
        exchange = make(world, mode=mode, alignment=4, power_of_two_scales=powers)
        rows, handle = exchange.dispatch(*inputs[world.rank], fp8=True)
        check_rows(exchange, rows, inputs, 4)
        assert (np.frexp(rows.scales[rows.scales > 0])[0] == 0.5).all() == powers
        again = exchange.dispatch_again(handle, inputs[world.rank][0], fp8=True)
        np.testing.assert_array_equal(again.values, rows.values, strict=True)


@cases.each(*MODES)
def load_leads_to_a_balanced_placement(world, mode):
    exchange, (tokens, ids, weights) = make(world, mode=mode), draw(world.rank)
    ids[:] = [0, 0, 5]
    exchange.dispatch(tokens, ids, weights)
    world.all_reduce(load := np.array(exchange.load()))
    assert load.tolist() == [2 * sum(TOKENS), 0, 0, 0, 0, sum(TOKENS), 0]
    exchange.reset_load()
    assert not any(exchange.load())

    exchange = make(world, mode=mode, placement=balanced_placement(load, world.size, 4))
    rows, _ = exchange.dispatch(tokens, ids, weights)
    assert abs(len(rows.values) - sum(TOKENS)) <= 6


@cases.each(*MODES)
def rows_last_while_they_are_held_and_are_then_reused(world, mode):
    gc.disable()
    exchange = make(world, mode=mode)
    rows, handle = exchange.dispatch(*draw(world.rank))
    address, view, copy = rows.values.ctypes.data, rows.values[1:], rows.values[1:].copy()
    assert not rows.values.flags.owndata
    del rows
    other = exchange.dispatch_again(handle, draw(world.rank, seed=1)[0])
    assert other.values.ctypes.data != address
    np.testing.assert_array_equal(view, copy)

    del view
    # If the memory had been freed instead, this would be likely to take it.
    decoys = [np.ones(other.values.size * 9 // 8, np.float32) for _ in range(4)]
    rows = exchange.dispatch_again(handle, draw(world.rank)[0])
    assert rows.values.ctypes.data == address
    gc.enable()
    del exchange, handle, other, decoys
    make(world, mode=mode).dispatch(*draw(world.rank, seed=2))
    np.testing.assert_array_equal(rows.values[1:], copy)


@cases.each(*MODES)
def no_array_is_copied(world, mode):
    exchange, (tokens, ids, weights) = make(world, mode=mode), draw(2)
    experts = np.ones((len(exchange.local_experts), HIDDEN, HIDDEN), np.float32)
    results, output = np.empty((3 * ids.size, HIDDEN), np.float32), np.empty_like(tokens)
    # This sees what NumPy and Python allocate.
    tracemalloc.start()
    rows, handle = exchange.dispatch(tokens, ids, weights)
    results = gemm.grouped(rows.values, experts, offsets=rows.offsets, out=results[: handle.rows])
    exchange.combine(handle, results, out=output)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tokens.nbytes / 2


def read_only(array):
    array.flags.writeable = False
    return array


@cases.each(*MODES)
def a_bad_argument_fails_every_rank(world, mode):
    tokens, ids, weights = draw(CULPRIT)
    stale = make(world, mode=mode).dispatch(*draw(world.rank))[1]
    dispatches = {
        "hidden=200": (tokens.T.copy(), ids, weights),
        "top_k=3": (tokens, ids.reshape(-1), weights),
        "array or a tensor": (tokens, ids, None),
        "contiguous": (np.asfortranarray(tokens), ids, weights),
        "`tokens`.*f(loat)?16": (tokens.astype(np.float16), ids, weights),
        "`ids`": (tokens, weights, weights),
        "`weights`.*f(loat)?64": (tokens, ids, weights.astype(float)),
        "expert 7": (tokens, np.full_like(ids, 7), weights),
        "`max_tokens` is 30": tuple(array.repeat(2, 0) for array in (tokens, ids, weights)),
    }
    for words, arguments in dispatches.items():
        exchange = make(world, mode=mode)
        with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
            exchange.dispatch(*arguments if world.rank == CULPRIT else draw(world.rank))
        assert list(caught.value.ranks) == [CULPRIT]

    combines = {
        "`handle` must": lambda rows: {"handle": None},
        "stale": lambda rows: {"handle": stale},
        "`results` has shape": lambda rows: {"results": rows.values[1:]},
        "read-only": lambda rows: {"out": read_only(tokens.copy())},
        "overlap": lambda rows: {"out": rows.values[:30]},
    }
    for words, change in combines.items():
        exchange = make(world, mode=mode)
        rows, handle = exchange.dispatch(*draw(world.rank))
        world.barrier()
        mistake = change(rows) if world.rank == CULPRIT else {}
        with pytest.raises(tenon.InvalidArgumentError, match=words):
            exchange.combine(**{"handle": handle, "results": rows.values, **mistake})


@cases.each(*MODES)
def a_bad_setting_fails_every_rank(world, mode):
    for kind, words, mistake in [
        (tenon.InvalidArgumentError, "unknown mode", {"mode": "fast"}),
        (tenon.InvalidArgumentError, "`hidden`", {"hidden": -1}),
        (tenon.InvalidArgumentError, "`top_k`", {"top_k": 0}),
        (tenon.InvalidArgumentError, "`dtype`", {"dtype": np.float64}),
        (tenon.InvalidArgumentError, "`placement`", {"placement": [0, 1, 2]}),
        (tenon.MismatchError, "`alignment`", {"alignment": 2}),
    ]:
        with pytest.raises(kind, match=words):
            make(world, **{"mode": mode, **(mistake if world.rank == CULPRIT else {})})
        world.barrier()


@cases.each(*MODES)
def a_wait_lets_threads_run_and_answers_ctrl_c(world, mode):
    exchange = make(world, mode=mode)
    if world.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            exchange.dispatch(*draw(0))
    world.barrier()
    with pytest.raises(tenon.Error, match=r"(?i)interrupt"):
        for _ in range(2):
            exchange.dispatch(*draw(world.rank))


test_on_three_ranks = cases.test()


def outlive_a_rank(mode):
    world = tenon.connect()
    exchange = make(world, mode=mode)
    rows, handle = exchange.dispatch(*draw(world.rank))
    with pytest.raises(tenon.RankFailedError, match="rank 2") as caught:
        world.barrier()
        if world.rank == CULPRIT:
            os.kill(os.getpid(), signal.SIGKILL)
        exchange.combine(handle, rows.values)
    assert caught.value.ranks == (CULPRIT,)
    with pytest.raises(tenon.RankFailedError, match="rank 2"):
        exchange.combine(handle, rows.values)
    a_layer_matches_numpy(world.shrink(), mode)


@pytest.mark.parametrize(("mode", "transport"), [("throughput", "tcp"), ("low-latency", "shm")])
def test_a_killed_rank_is_named_and_the_others_go_on(mode, transport):
    with ranks.start(outlive_a_rank, 3, mode, transport=transport) as (*survivors, victim):
        assert victim.finish()[0] == -signal.SIGKILL
        for rank in survivors:
            rank.result()
