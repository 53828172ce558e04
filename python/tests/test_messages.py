"""Bytes of unknown length, probes and withdrawn sends, between real processes."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
import tenon

from ranks import Cases

LARGE = 1 << 20
SIZE = 3

cases, over_tcp = Cases(SIZE), Cases(SIZE, transport="tcp")
over_tcp.checks = cases.checks


def data(seed, length):
    return np.random.default_rng(seed).bytes(length)


def eventually(poll):
    deadline = time.monotonic() + 60
    while not (value := poll()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return value


@cases.each(0, 5, 249, 3 * LARGE)
def bytes_of_any_length_are_broadcast_and_gathered(group, length):
    everyones = [data(rank, length * rank) for rank in range(SIZE)]
    mine = everyones[group.rank]
    assert group.broadcast_bytes(mine if group.rank == 1 else None, root=1) == everyones[1]
    assert group.gather_bytes(bytearray(mine), 2) == (everyones if group.rank == 2 else [])
    assert group.all_gather_bytes(np.frombuffer(mine, np.uint8)) == everyones


@cases.each(0, 5, 3 * LARGE)
def a_message_of_any_length_is_probed_and_received(group, length):
    assert group.probe(tag=7) is None
    group.barrier()
    if group.rank == 2:
        group.send(data(0, length), 0, 7)
        group.send(np.zeros(length, np.float32), 0)
    elif group.rank == 0:
        assert eventually(lambda: group.probe(tag=7)) == tenon.Received(2, length)
        assert group.probe(1, 7) is None
        assert group.recv_bytes(tag=7) == (data(0, length), 2)
        group.recv(np.empty(eventually(lambda: group.probe(2)).count, np.float32))
    group.barrier()


@cases.add
def a_withdrawn_send_is_freed_and_never_received(group):
    if group.rank == 0:
        array = np.zeros(LARGE, np.uint8)
        alive, request = weakref.ref(array), group.send(array, 1, async_op=True)
        small, called = group.send(b"small", 1, async_op=True), threading.Event()
        request.add_done_callback(lambda _: called.set())
        del array
        assert (request.withdraw(), request.withdraw(), small.withdraw()) == (True, True, False)
        assert called.wait(60)
        small.wait()
        with pytest.raises(tenon.InvalidArgumentError, match="withdrawn"):
            request.wait()
        gc.collect()
        assert alive() is None
    group.barrier()
    if group.rank == 1:
        assert group.recv_bytes(0) == (b"small", 0)
    assert group.recv(bytearray(1), async_op=True).withdraw()


@cases.add
def a_collective_cannot_be_withdrawn_and_goes_on(group):
    request = group.barrier(async_op=True)
    with pytest.raises(tenon.InvalidArgumentError, match="can be withdrawn"):
        request.withdraw()
    request.wait()


@cases.add
def bytes_over_the_limit_raise_on_every_rank_and_leave_the_group_usable(group):
    with pytest.raises(tenon.InvalidArgumentError, match="over the limit"):
        group.all_gather_bytes(np.zeros(1 << 29, np.uint8))
    group.barrier()


@cases.add
def bad_arguments_are_named(group):
    for call, words in [
        (lambda group: group.all_gather_bytes("text"), "`data` is a str"),
        (lambda group: group.broadcast_bytes(None, group.rank), "`data` is a NoneType"),
        (lambda group: group.gather_bytes(b"", SIZE), "`root`"),
        (lambda group: group.recv_bytes(tag=-1), "`tag`"),
        (lambda group: group.probe("any"), "`source`"),
    ]:
        with group.duplicate() as own, pytest.raises(tenon.InvalidArgumentError, match=words):
            call(own)


test_over_shm = cases.test()
test_over_tcp = over_tcp.test()
