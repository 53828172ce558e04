"""Every call, on NumPy's arrays, between real processes."""

import array
import gc
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import reduce

import numpy as np
import pytest
import tenon
from numpy.testing import assert_array_equal as same

from ranks import Cases

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"bit-and": np.bitwise_and, "bit-or": np.bitwise_or, "bit-xor": np.bitwise_xor}
SIZE = 3

cases, over_tcp = Cases(SIZE), Cases(SIZE, transport="tcp")
over_tcp.checks = cases.checks


def data(rank, count, dtype):
    values = np.random.default_rng(rank).integers(0, 4, (2, count))
    return (values[0] + 1j * values[1] if dtype in COMPLEX else values[0]).astype(dtype)


def finish(request):
    return request.wait() if isinstance(request, tenon.Request) else request


@cases.each(*INTEGERS, *FLOATS, *COMPLEX, "bool")
def reductions_match_numpy(group, dtype):
    ops = {"sum": np.add} if dtype in COMPLEX else OPS if dtype in FLOATS else OPS | BITWISE
    for count, async_op in [(0, False), (3, True), (60_003, False)]:
        inputs = [data(rank, count, dtype) for rank in range(SIZE)]
        for op, function in ops.items():
            expected, mine = reduce(function, inputs), inputs[group.rank]
            everywhere, rooted, block = mine.copy(), mine.copy(), np.empty(count // SIZE, dtype)
            finish(group.all_reduce(everywhere, op, async_op=async_op))
            finish(group.reduce(rooted, op, 1, async_op=async_op))
            finish(group.reduce_scatter(mine, block, op, async_op=async_op))
            assert everywhere.tobytes() == expected.tobytes()
            same(rooted, expected if group.rank == 1 else mine)
            same(block, np.split(expected, SIZE)[group.rank])


@cases.each("int16", "float32", "complex64")
def averages_divide_by_the_size(group, dtype):
    values = data(0, 100, dtype) * 3 * group.rank
    group.all_reduce(values, op="average")
    same(values, data(0, 100, dtype) * 3)


@cases.each("bool", "int16", "uint64", "float16", "complex128", "longdouble")
def data_moves(group, dtype):
    me = group.rank
    for count, async_op in [(0, True), (3, False), (30_000, True)]:
        inputs = [data(rank, count, dtype) for rank in range(SIZE)]
        mine, one, whole = inputs[me], np.empty(count, dtype), np.empty((SIZE, count), dtype)
        mine.flags.writeable = False
        finish(group.broadcast(mine if me == 2 else one, 2, async_op=async_op))
        same(mine if me == 2 else one, inputs[2])
        finish(group.gather(mine, whole if me == 1 else None, 1, async_op=async_op))
        finish(group.scatter(whole if me == 1 else None, one, 1, async_op=async_op))
        same(one, mine)
        finish(group.all_gather(mine, whole, async_op=async_op))
        same(whole, inputs)
        finish(group.all_to_all(mine, one, async_op=async_op))
        same(one, np.concatenate([np.split(each, SIZE)[me] for each in inputs]))
        got = finish(group.send_recv(mine, (me + 1) % SIZE, one, async_op=async_op))
        assert got == tenon.Received(source=(me - 1) % SIZE, count=count)
        same(one, inputs[me - 1])
        finish(group.barrier(async_op=async_op))


@cases.add
def blocks_may_be_uneven(group):
    me, counts = group.rank, [2, 0, 5]
    mine, whole = np.full(counts[me], me + 1), np.zeros(7, int)
    group.all_gather(mine, whole, counts=counts)
    same(whole, np.repeat([1, 2, 3], counts))
    group.reduce_scatter(whole, mine, counts=np.array(counts))
    group.gather(mine, whole, counts=tuple(counts))
    group.scatter(whole + 1, mine, counts=counts)
    same(mine, [3 * (me + 1) + 1] * counts[me])
    got = np.zeros(SIZE * me, int)
    group.all_to_all(np.full(3, me), got, counts=[me] * SIZE, input_counts=range(SIZE))
    same(got, np.repeat(range(SIZE), me))


@cases.each(2, 50_000)
def input_and_output_may_overlap(group, count):
    me = group.rank
    inputs = np.array([data(rank, SIZE * count, "int64").reshape(SIZE, -1) for rank in range(SIZE)])
    # The ranks' own blocks are in place; with block 0, only rank 0 is.
    for blocks in ([0, 1, 2], [0, 0, 0]):
        whole = inputs[me].copy()
        group.all_gather(whole[blocks[me]], whole)
        same(whole, inputs[range(SIZE), blocks])
        whole = inputs[me].copy()
        group.gather(whole[blocks[me]], whole, 1)
        same(whole, inputs[range(SIZE), blocks] if me == 1 else inputs[me])
        for scatters, result in [(True, inputs[1, me]), (False, inputs.sum(0)[me])]:
            whole, expected = inputs[me].copy(), inputs[me].copy()
            expected[blocks[me]] = result
            call = group.scatter if scatters else group.reduce_scatter
            call(whole, whole[blocks[me]], 1 if scatters else "sum")
            same(whole, expected)
    whole = inputs[me].copy()
    group.all_to_all(whole, whole)
    same(whole, inputs[:, me])
    flat = inputs[me].flatten()
    group.send_recv(flat[1:], (me + 1) % SIZE, flat[:-1], async_op=True).wait()
    same(flat[:-1], inputs[me - 1].flatten()[1:])


@cases.add
def any_buffer_will_do(group):
    numbers, text, scalar = array.array("i", [1, 2]), bytearray(3), np.array(1.5)
    group.all_reduce(numbers)
    group.all_reduce(scalar)
    group.all_gather(b"abc"[group.rank :][:1], memoryview(text))
    assert (list(numbers), text, scalar) == ([3, 6], b"abc", 4.5)


@cases.add
def messages_are_matched_by_tag_and_land_in_place(group):
    if group.rank == 0:
        whole = np.zeros(8)
        assert group.recv(whole[4:], tag=2) == tenon.Received(2, 2)
        assert group.recv(whole[:4], source=1, tag=1) == tenon.Received(1, 1)
        same(whole, [1, 0, 0, 0, 2, 2, 0, 0])
    else:
        assert group.send(np.full(group.rank, float(group.rank)), 0, group.rank) is None


@cases.add
def groups_are_made_from_groups(group):
    me = group.rank
    group.timeout = timedelta(seconds=42)
    made = [group.split(me % 2, SIZE - me), group.subgroup([2, 1]), group.duplicate()]
    made.append(group.named_subgroup([1, 0], "pair") if me < 2 else None)
    expected = [[[2, 0], [1]][me % 2], [2, 1], [0, 1, 2], [1, 0]]
    for child, members in zip(made, expected, strict=True):
        assert (child is None) == (me not in members)
        if child is not None:
            ranks = np.empty(child.size, int)
            child.all_gather(np.array(me), ranks)
            assert list(ranks) == child.members == members
            assert (child.rank, child.timeout) == (members.index(me), 42)
    assert group.transport((me + 1) % SIZE) in ("shm", "tcp")
    assert group.transport(SIZE) is None


@cases.add
def a_wait_that_times_out_leaves_the_request_pending(group):
    got = np.zeros(1)
    request = group.recv(got, group.rank, async_op=True)
    for timeout in (0, 0.01, "10ms", timedelta(milliseconds=10)):
        with pytest.raises(TimeoutError):
            request.wait(timeout)
    assert not request.test()
    group.send(np.ones(1), group.rank)
    assert request.wait(float("inf")) == request.wait() == tenon.Received(group.rank, 1)
    assert request.test() and got == 1


@cases.add
def a_buffer_lives_for_as_long_as_it_is_in_flight(group):
    side, values = group.duplicate(), np.ones(1 << 18)
    alive = weakref.ref(values)
    if group.rank == 0:
        group.all_reduce(values, async_op=True)
        del values
        gc.collect()
        assert alive() is not None
    side.barrier()
    if group.rank != 0:
        group.all_reduce(values)
        assert (values == 3).all()
        del values
    for _ in range(1000):
        gone = np.array(alive() is None)
        group.all_reduce(gone, "min")
        if gone:
            break
    assert gone


@cases.add
def a_buffer_in_flight_cannot_be_resized(group):
    text = bytearray(1)
    request = group.recv(text, group.rank, async_op=True)
    with pytest.raises(BufferError):
        text.extend(b"more")
    del request
    text.extend(b"more")


@cases.add
def waiters_and_callbacks_share_a_request_and_hold_up_no_other(group):
    done, values = queue.SimpleQueue(), np.ones(1000)
    late = group.recv(np.zeros(1), group.rank, async_op=True)
    late.add_done_callback(lambda request: done.put(request.wait()))
    group.all_reduce(values, async_op=True).add_done_callback(
        lambda request: done.put((request.test(), values[0]))
    )
    assert done.get(timeout=60) == (True, 3)
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(late.wait) for _ in range(3)]
        with pytest.raises(tenon.TimeoutError):
            late.wait(0.05)
        group.send(np.ones(1), group.rank)
        assert [wait.result() for wait in waits] == [tenon.Received(group.rank, 1)] * 3
    assert done.get(timeout=60) == tenon.Received(group.rank, 1)
    late.add_done_callback(lambda _: done.put(threading.get_ident()))
    assert done.get(timeout=60) != threading.get_ident()


@cases.add
def a_callback_runs_at_the_timeout_at_the_latest(group):
    done, group.timeout = queue.SimpleQueue(), 0.05
    group.recv(np.zeros(1), group.rank, async_op=True).add_done_callback(done.put)
    with pytest.raises(tenon.TimeoutError):
        done.get(timeout=60).test()


@cases.add
def threads_take_turns(group):
    def reduce_often(_):
        for _ in range(50):
            values = np.ones(100)
            group.all_reduce(values)
            assert (values == 3).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(reduce_often, range(4)))


@cases.add
def blocking_sends_and_receives_of_several_threads_pass_each_other_and_a_collective(group):
    after, before = (group.rank + 1) % SIZE, (group.rank - 1) % SIZE
    got, total = np.zeros((2, 1 << 20)), np.ones(1)
    with ThreadPoolExecutor(2) as pool:
        receives = [pool.submit(group.recv, got[tag], before, tag) for tag in (0, 1)]
        threading.Event().wait(0.05)
        group.all_reduce(total)
        for tag in 1, 0:
            group.send(np.full(1 << 20, 10.0 * group.rank + tag), after, tag)
        assert [receive.result().source for receive in receives] == [before] * 2
    assert total == SIZE and ([10 * before, 10 * before + 1] == got.T).all()


@cases.add
def a_blocked_thread_leaves_the_gil_and_is_freed_by_close(group):
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(group.recv, np.zeros(1), group.rank)
        threading.Event().wait(0.05)
        assert not blocked.done() and group.failed_ranks() == []
        group.close()
        with pytest.raises(tenon.InvalidArgumentError, match="closed"):
            blocked.result()
    group.close()
    with pytest.raises(tenon.InvalidArgumentError, match="closed"):
        group.barrier()


@cases.each("int8/uint8", "bool/uint8", "complex64/float64", "complex128/longdouble")
def ranks_that_differ_in_type_are_told(group, pair):
    dtype = pair.split("/")[group.rank == 1]
    with pytest.raises(tenon.MismatchError) as caught:
        group.all_gather(np.zeros(2, dtype), np.zeros(6, dtype))
    error = pickle.loads(pickle.dumps(caught.value))
    assert 1 in error.ranks and "all_gather(2" in str(error)


@cases.add
def a_rank_that_skips_a_call_is_named(group):
    side, group.timeout = group.duplicate(), 0.3
    if group.rank != 2:
        with pytest.raises(TimeoutError) as caught:
            group.barrier()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, tenon.Error) and error.ranks == (2,)
    side.barrier()


@cases.add
def an_exception_that_leaves_a_with_block_reaches_the_peers(group):
    child = group.duplicate()
    group.barrier()
    if group.rank == 1:
        with pytest.raises(KeyError), child:
            raise KeyError("lost")
    else:
        with pytest.raises(tenon.AbortedError, match="rank 1 raised KeyError: 'lost'"):
            child.recv(np.zeros(1))


test_over_shm = cases.test()
test_over_tcp = over_tcp.test()
