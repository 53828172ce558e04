"""Dispatch and combine in two halves, and the footprint of an exchange."""

import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import tenon
from tenon.ep import footprint

from ranks import Cases, run, start
from test_ep import CULPRIT, EXPERTS, HIDDEN, MODES, SHAPE, TOP_K, check_rows, draw, make, read_only
from test_group_faults import outcome, press_ctrl_c, say, until_ctrl_c

cases, over_tcp = Cases(size=3, transport="shm"), Cases(size=3, transport="tcp")
over_tcp.checks = cases.checks


@cases.each("float32", "float16", "fp8")
def halves_give_what_whole_calls_do(world, form):
    for mode in MODES:
        compare_with_whole_calls(world, form, mode)


def compare_with_whole_calls(world, form, mode):
    dtype, fp8 = np.float16 if form == "float16" else np.float32, form == "fp8"
    exchange = make(world, dtype, alignment=4, mode=mode)
    for seed in range(3):
        inputs = [draw(rank, dtype, seed) for rank in range(world.size)]
        rows, handle = exchange.send_dispatch(*inputs[world.rank], fp8=fp8).receive()
        check_rows(exchange, rows, inputs, 4)
        assert (rows.scales is not None) == fp8
        is_mine = [np.isin(ids, exchange.local_experts) for _, ids, _ in inputs]
        assert handle.tokens_received == sum(picks.any(1).sum() for picks in is_mine)

        results = np.random.default_rng(seed).random((handle.rows, HIDDEN)).astype(dtype)
        whole = exchange.combine(handle, results)
        halves = exchange.send_combine(handle, results).receive()
        np.testing.assert_array_equal(halves, whole, strict=True)
        halves[:] = -1
        assert exchange.send_combine(handle, results).receive(out=halves) is halves
        np.testing.assert_array_equal(halves, whole)


@cases.each(*MODES)
def a_first_half_waits_for_nobody_and_may_meet_a_whole_call(world, mode):
    exchange, inputs = make(world, mode=mode), [draw(rank) for rank in range(world.size)]
    if world.rank == 0:
        sent = exchange.send_dispatch(*inputs[0])
        assert not sent.test()
    world.barrier()
    while world.rank == 0 and not sent.test():
        time.sleep(0.001)
    rows, handle = sent.receive() if world.rank == 0 else exchange.dispatch(*inputs[world.rank])
    check_rows(exchange, rows, inputs)
    if world.rank == 0:
        sent = exchange.send_combine(handle, rows.values)
        assert not sent.test()
    world.barrier()
    output = sent.receive() if world.rank == 0 else exchange.combine(handle, rows.values)
    np.testing.assert_array_equal(output, exchange.combine(handle, rows.values))


@cases.each(*MODES)
def a_half_needs_neither_its_arguments_nor_a_name_for_its_exchange(world, mode):
    inputs = [draw(rank) for rank in range(world.size)]
    exchange, own = make(world, mode=mode), draw(world.rank)
    sent, gone = exchange.send_dispatch(*own), [weakref.ref(array) for array in own]
    own[0][:], own[1][:], own[2][:] = 9, 0, 9
    del own
    assert not any(exchange.load()) and all(array() is None for array in gone)
    rows, handle = sent.receive()
    check_rows(exchange, rows, inputs)
    assert sum(exchange.load()) == handle.rows

    expected = exchange.combine(handle, rows.values)
    sent = exchange.send_combine(handle, rows.values)
    rows.values[:] = 9
    del exchange, handle, rows
    np.testing.assert_array_equal(sent.receive(), expected)


@cases.add
def two_exchanges_have_two_calls_in_flight(world):
    exchanges = make(world), make(world)
    sent = [exchanges[seed].send_dispatch(*draw(world.rank, seed=seed)) for seed in (0, 1)]
    for seed in (1, 0):
        inputs = [draw(rank, seed=seed) for rank in range(world.size)]
        check_rows(exchanges[seed], sent[seed].receive()[0], inputs)


@cases.each("dispatch", "combine")
def a_call_between_the_halves_fails_every_rank(world, call):
    for is_dropped in False, True:
        exchange = make(world)
        rows, handle = exchange.dispatch(*draw(world.rank))
        arguments = draw(world.rank) if call == "dispatch" else (handle, rows.values)
        sent = getattr(exchange, f"send_{call}")(*arguments)
        if world.rank != CULPRIT:
            sent.receive()
        elif is_dropped:
            del sent
        world.barrier()
        with pytest.raises(tenon.InvalidArgumentError, match="never received") as caught:
            exchange.dispatch(*draw(world.rank))
        assert caught.value.ranks == (CULPRIT,)
        if world.rank == CULPRIT and not is_dropped:
            with pytest.raises(tenon.InvalidArgumentError, match="never received"):
                sent.receive()


@cases.each("dispatch", "combine")
def an_old_half_cannot_receive_a_later_call(world, call):
    exchange = make(world)
    rows, handle = exchange.dispatch(*draw(world.rank))
    send = getattr(exchange, f"send_{call}")
    arguments = draw(world.rank) if call == "dispatch" else (handle, rows.values)
    old = send(*arguments)
    old.receive()
    new = send(*arguments)
    if world.rank != CULPRIT:
        new.receive()
    world.barrier()
    with pytest.raises(tenon.InvalidArgumentError, match="called twice"):
        old.receive() if world.rank == CULPRIT else send(*arguments).receive()


@cases.add
def a_bad_argument_fails_every_rank(world):
    tokens, ids, weights = draw(CULPRIT)
    mistakes = {
        "hidden=200": lambda e, *_: e.send_dispatch(tokens.T.copy(), ids, weights),
        "array or a tensor": lambda e, *_: e.send_dispatch(None, ids, weights),
        "`tokens` holds": lambda e, *_: e.send_dispatch(tokens.astype(float), ids, weights),
        "`ids` holds": lambda e, *_: e.send_dispatch(tokens, weights, weights),
        "expert 7": lambda e, *_: e.send_dispatch(tokens, np.full_like(ids, 7), weights),
        "`handle` must": lambda e, _, values: e.send_combine(None, values),
        "`results` has shape": lambda e, handle, values: e.send_combine(handle, values[1:]),
        "`results` holds": lambda e, handle, values: e.send_combine(handle, values.astype(float)),
        "`out` has shape": lambda e, *rest: e.send_combine(*rest).receive(out=tokens[1:]),
        "`out` holds": lambda e, *rest: e.send_combine(*rest).receive(out=tokens.astype(float)),
        "read-only": lambda e, *rest: e.send_combine(*rest).receive(out=read_only(tokens.copy())),
    }
    for words, mistake in mistakes.items():
        exchange = make(world)
        rows, handle = exchange.dispatch(*draw(world.rank))
        world.barrier()
        with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
            if world.rank == CULPRIT:
                mistake(exchange, handle, rows.values)
            # The first may succeed, since a bad `out` comes after the culprit has sent its part.
            for _ in range(2):
                exchange.send_combine(handle, rows.values).receive()
        assert caught.value.ranks == (CULPRIT,)


@cases.each(*MODES)
def halves_need_the_same_call_on_all_ranks(world, mode):
    with pytest.raises(tenon.MismatchError, match="FP8"):
        make(world, mode=mode).send_dispatch(*draw(world.rank), fp8=world.rank == CULPRIT).receive()


@cases.each(*MODES)
def a_timeout_can_be_changed_and_its_error_names_the_call(world, mode):
    exchange = make(world, mode=mode)
    assert exchange.timeout == world.timeout
    with pytest.raises(tenon.InvalidArgumentError, match="`timeout`"):
        exchange.timeout = 0
    exchange.timeout = "50ms"
    assert exchange.timeout == 0.05
    if world.rank == 0:
        with pytest.raises(TimeoutError, match=r"^dispatch[ #\d]* on rank 0: rank 0 timed out"):
            exchange.send_dispatch(*draw(0)).receive()
    world.barrier()


@cases.each("throughput", "low-latency")
def a_footprint_needs_no_peer_and_bounds_the_rows(world, mode):
    settings = {**SHAPE, "dtype": np.float32, "mode": mode, "placement": [range(EXPERTS), [], []]}
    if world.rank == 0:
        with pytest.raises(tenon.InvalidArgumentError, match="`top_k`"):
            footprint(world, **settings | {"top_k": 0})
        bounds = footprint(world, **settings)
    picks = (SHAPE["max_tokens"], TOP_K)
    tokens, weights = np.ones((picks[0], HIDDEN), np.float32), np.ones(picks, np.float32)
    rows, _ = tenon.ep.Exchange(world, **settings).dispatch(tokens, np.zeros(picks, int), weights)
    if world.rank == 0:
        assert bounds.max_rows == len(rows.values) == 3 * weights.size
        arrays = rows.values, rows.weights, rows.offsets, rows.counts
        assert bounds.rows_bytes == sum(array.nbytes for array in arrays)
        assert (
            bounds.window_bytes > tokens.nbytes and 0 < bounds.handle_bytes < bounds.scratch_bytes
        )
        assert (bounds.halves_bytes > bounds.rows_bytes) == (mode == "throughput")
        assert (bounds.mapped_bytes > 0) == (world.transport(1) == "shm")


test_in_shared_memory = cases.test()
test_over_tcp = over_tcp.test()


def receive_from_the_victim(call, mode):
    world = tenon.connect(timeout="1h")
    exchange, arguments = make(world, mode=mode), draw(world.rank)
    rows, handle = exchange.dispatch(*arguments)
    if world.rank == CULPRIT:
        say("ready")
        signal.pause()
    if call == "dispatch":
        sent = exchange.send_dispatch(*arguments)
    else:
        sent = exchange.send_combine(handle, rows.values)
    threading.Timer(0.1, say, ["ready"]).start()
    return outcome(sent.receive)[:2]


@pytest.mark.parametrize(("call", "transport"), [("dispatch", "tcp"), ("combine", "shm")])
@pytest.mark.parametrize("mode", MODES)
def test_a_kill_ends_a_receive(call, transport, mode):
    with start(receive_from_the_victim, 3, call, mode, transport=transport) as ranks:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
        ranks[CULPRIT].kill()
        for rank in ranks[:CULPRIT]:
            assert rank.result() == (tenon.RankFailedError, (CULPRIT,))


def be_interrupted(mode):
    world = tenon.connect(timeout="1h")
    exchange = make(world, mode=mode)
    if world.rank == 0:
        until_ctrl_c(exchange.send_dispatch(*draw(0)).receive)
    world.barrier()
    return outcome(lambda: [exchange.dispatch(*draw(world.rank)) for _ in range(2)])[:2]


@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_in_a_receive_fails_the_exchange_everywhere(mode):
    with start(be_interrupted, 2, mode) as ranks:
        press_ctrl_c(ranks[0])
        assert [rank.result() for rank in ranks] == [(tenon.AbortedError, (0,))] * 2


def fork_between_the_halves(mode):
    world = tenon.connect()
    exchange, inputs = make(world, mode=mode), [draw(rank) for rank in range(world.size)]
    sent = exchange.send_dispatch(*inputs[world.rank])
    if (child := os.fork()) == 0:
        assert "parent process" in outcome(sent.receive)[2]
        raise SystemExit
    status = os.waitpid(child, 0)[1]
    check_rows(exchange, sent.receive()[0], inputs)
    return status


@pytest.mark.parametrize("mode", MODES)
def test_a_forked_child_cannot_take_its_parents_half(mode):
    assert run(fork_between_the_halves, 2, mode) == [0, 0]
