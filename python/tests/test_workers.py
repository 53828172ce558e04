"""Ranks that are workers of `multiprocessing`, which end without running exit handlers."""

import atexit
import multiprocessing
import os
import threading

import pytest
import tenon

from ranks import run

KEPT = []


def send_and_end(store, how):
    world = tenon.connect(rank=1, size=2, store=store)
    KEPT.append(world)
    world.barrier()
    if how == "thread":
        threading.Timer(0.3, world.send, [b"last", 0]).start()
        return
    if how == "atexit":
        atexit.register(world.send, b"last", 0)
        return
    world.send(b"last", 0)
    if how == "_exit":
        os._exit(0)
    if how == "raise":
        raise KeyError("lost")


def outlive_a_worker(method, how):
    store = os.environ["TENON_STORE"]
    worker = multiprocessing.get_context(method).Process(target=send_and_end, args=(store, how))
    worker.start()
    with tenon.connect(size=2) as world:
        try:
            world.barrier()
            worker.join(60)
            message = bytearray(4)
            world.recv(message, 1)
            assert message == b"last"
        except tenon.AbortedError as error:
            return str(error)
        with pytest.raises(tenon.RankFailedError) as failure:
            world.barrier()
        return str(failure.value)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize(
    ("how", "words"), [("return", "has left"), ("thread", "has left"), ("_exit", "died")]
)
def test_a_workers_last_message_arrives_and_only_exit_counts_as_a_death(method, how, words):
    assert words in run(outlive_a_worker, 1, method, how)[0]


def test_a_spawned_workers_exit_handlers_can_use_its_groups():
    assert "has left" in run(outlive_a_worker, 1, "spawn", "atexit")[0]


def test_an_exception_that_ends_a_worker_reaches_its_peers():
    assert "KeyError: 'lost'" in run(outlive_a_worker, 1, "fork", "raise")[0]
