"""Kills, signals, forks and exits."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest
import tenon

from ranks import run, start

# So that only the interpreter's exit lets go of them.
KEPT = []


def say(*words):
    print(*words, flush=True)


def outcome(call, *args):
    try:
        return call(*args)
    except tenon.Error as error:
        return type(error), error.ranks, str(error)


def survive_a_kill():
    world = tenon.connect()
    world.barrier()
    if world.rank == 1:
        say("ready")
        signal.pause()
    done = threading.Event()
    request = world.all_reduce(bytearray(1 << 20), async_op=True)
    request.add_done_callback(lambda _: done.set())
    say("ready")
    assert done.wait(60)
    error, failed, total = outcome(request.wait), world.failed_ranks(), bytearray([1])
    world.shrink().all_reduce(total)
    return error[:2], failed, total[0]


def test_survivors_of_a_kill_name_the_rank_and_carry_on():
    with start(survive_a_kill, 3) as ranks:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
        ranks[1].kill()
        for rank in ranks[::2]:
            assert rank.result() == ((tenon.RankFailedError, (1,)), [1], 2)


def until_ctrl_c(call, *args):
    """Makes a call that only a signal ends. Its handler's first run must not disturb the call."""

    def handler(*_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        say("again")

    signal.signal(signal.SIGINT, handler)
    threading.Timer(0.1, say, ["now"]).start()
    with pytest.raises(KeyboardInterrupt):
        call(*args)


def press_ctrl_c(rank):
    for prompt in ("now\n", "again\n"):
        assert rank.stdout.readline() == prompt, rank.finish()
        rank.send_signal(signal.SIGINT)


def connect_alone():
    for rank in (0, 1):
        until_ctrl_c(tenon.connect, f"rank={rank} size=2 timeout=1h")


def test_ctrl_c_ends_a_wait_for_absent_ranks():
    with start(connect_alone, 1) as (rank,):
        press_ctrl_c(rank)
        press_ctrl_c(rank)
        rank.result()


CALLS = [
    lambda group: group.all_reduce(bytearray(1 << 20)),
    lambda group: group.recv(bytearray(1)),
    lambda group: group.split(0, 0),
    lambda group: group.shrink(),
]


def be_interrupted():
    world, errors = tenon.connect(timeout="1h"), []
    for call in CALLS:
        group = world.duplicate()
        if world.rank == 0:
            until_ctrl_c(call, group)
        else:
            errors.append(outcome(group.recv, bytearray(1))[0])
    total = bytearray([1])
    if world.rank == 0:
        request = world.all_reduce(total, async_op=True)
        until_ctrl_c(request.wait)
        world.send(b"!", 1)
        request.wait()
    else:
        world.recv(bytearray(1))
        world.all_reduce(total)
    return errors, total[0]


def test_ctrl_c_fails_a_blocking_call_everywhere_but_leaves_a_request_pending():
    with start(be_interrupted, 2) as ranks:
        for _ in range(len(CALLS) + 1):
            press_ctrl_c(ranks[0])
        assert [rank.result() for rank in ranks] == [([], 2), ([tenon.AbortedError] * 4, 2)]


def call_from_a_handler():
    """Rank 0 waits in a collective and rank 1 in a receive, each on a group of its own."""
    world, seen = tenon.connect(), []
    pair, alone = world.duplicate(), world.split(world.rank, 0)
    group, call = [(pair, pair.barrier), (alone, lambda: alone.recv(bytearray(1)))][world.rank]
    signal.signal(signal.SIGALRM, lambda *_: (seen.append(outcome(group.barrier)), group.close()))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    outer = outcome(call)
    world.barrier()
    return outer, seen[0]


def test_a_signal_handler_that_uses_the_waiting_group_does_not_hang():
    (collective, refused), (receive, allowed) = run(call_from_a_handler, 2)
    assert "closed" in collective[2] and "signal handler" in refused[2]
    assert "closed" in receive[2] and allowed is None


def abort_while_blocked():
    world = tenon.connect()
    world.barrier()
    if world.rank == 0:
        threading.Timer(0.1, world.abort, ["out of tea"]).start()
    return outcome(world.recv, bytearray(1))


def test_abort_gets_through_while_another_thread_waits():
    for kind, ranks, message in run(abort_while_blocked, 2):
        assert (kind, ranks) == (tenon.AbortedError, (0,)) and "out of tea" in message


def exit_untidily(how):
    world, total = tenon.connect(), bytearray([1]) * (1 << 20)
    side = world.duplicate()
    if world.rank == 1:
        world.all_reduce(total)
        world.send(b"!", 0)
        return total[-1], outcome(world.barrier), world.failed_ranks()
    KEPT.extend([world, side.recv(bytearray(1), async_op=True)])
    KEPT[-1].add_done_callback(lambda request: say(outcome(request.wait)[2]))
    for call in (lambda: side.recv(bytearray(1)), KEPT[-1].wait):
        threading.Thread(target=call, daemon=True).start()
    world.all_reduce(total, async_op=True)
    time.sleep(0.1)
    world.recv(bytearray(1), 1)
    if how == "raise":
        raise KeyError("lost")
    sys.exit(3)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_exit_with_requests_and_daemon_threads_leaves_the_job_properly(transport):
    with start(exit_untidily, 2, "exit", transport=transport) as (leaver, peer):
        assert leaver.finish() == (3, "")
        assert "has left the job" in leaver.stdout.read()
        total, (kind, ranks, _), failed = peer.result()
        assert (total, kind, ranks, failed) == (2, tenon.RankFailedError, (0,), [])


def exit_with_callbacks_added_while_threads_wait():
    world = tenon.connect()
    requests = [world.recv(bytearray(1), async_op=True) for _ in range(20)]
    KEPT.extend([world, *requests])
    for request in requests:
        threading.Thread(target=request.wait, daemon=True).start()
    time.sleep(0.1)
    for request in requests:
        request.add_done_callback(lambda _: say("called"))
    time.sleep(0.1)
    sys.exit(3)


def test_the_exit_runs_callbacks_of_requests_that_other_threads_wait_for():
    with start(exit_with_callbacks_added_while_threads_wait, 1) as (rank,):
        assert rank.finish() == (3, "")
        assert rank.stdout.read().count("called") == 20


def test_an_uncaught_exception_reaches_the_peers():
    with start(exit_untidily, 2, "raise") as (leaver, peer):
        status, errors = leaver.finish()
        assert status == 1 and errors.endswith("KeyError: 'lost'\n")
        _, (kind, ranks, message), _ = peer.result()
        assert (kind, ranks) == (tenon.AbortedError, (0,))
        assert "uncaught KeyError: 'lost'" in message


def raise_in_the_world_and_live_on():
    with contextlib.suppress(KeyError), tenon.connect(timeout=20) as world:
        side = world.duplicate()
        KEPT.append(side)
        if world.rank == 1:
            side.send(bytearray(1), 0)
            return outcome(lambda: side.recv(bytearray(1), 0))
        side.recv(bytearray(1), 1)
        raise KeyError("lost")


def test_an_exception_that_leaves_the_world_reaches_peers_in_other_groups():
    with start(raise_in_the_world_and_live_on, 2) as (_, peer):
        kind, ranks, message = peer.result()
        assert (kind, ranks) == (tenon.AbortedError, (0,)) and "KeyError: 'lost'" in message


def exit_with_a_call_in_flight():
    world, total = tenon.connect(), bytearray([1]) * (1 << 22)
    KEPT.append(world)
    if world.rank == 0:
        world.all_reduce(total, async_op=True)
    else:
        time.sleep(0.2)
        world.all_reduce(total)
        return total[-1]


def test_an_exit_lets_a_call_in_flight_finish():
    assert run(exit_with_a_call_in_flight, 2) == [None, 2]


def called_back(group):
    done = threading.Event()
    group.barrier(async_op=True).add_done_callback(lambda _: done.set())
    return done.wait(60)


def fork_while_busy():
    world = tenon.connect()
    assert called_back(world)
    busy, request = world.duplicate(), world.recv(bytearray(1), async_op=True)
    threading.Thread(target=lambda: busy.recv(bytearray(1)), daemon=True).start()
    time.sleep(0.05)
    if (child := os.fork()) == 0:
        for call in (world.barrier, busy.barrier, request.wait):
            assert "parent process" in outcome(call)[2]
        busy.close()
        assert called_back(tenon.connect(rank=0, size=1, job=f"child-{world.rank}"))
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    return status, called_back(world), world.barrier(), world.failed_ranks()


def test_a_forked_child_is_refused_and_its_exit_disturbs_nobody():
    assert run(fork_while_busy, 2) == [(0, True, None, [])] * 2


def broadcast_as_root_and_close():
    def block():
        with tenon.connect(transport="shm") as world, world.duplicate() as side:
            world.barrier()
            world.broadcast(bytearray(1), world.rank)
            side.barrier()

    return outcome(block)


def test_leaving_a_with_block_reports_a_mismatch_in_the_last_call():
    for kind, ranks, message in run(broadcast_as_root_and_close, 2):
        assert (kind, ranks) == (tenon.MismatchError, (0, 1)) and "broadcast" in message


def reuse_the_buffer_of_a_dropped_receive():
    with tenon.connect() as world:
        messages = [bytes([number]) * (1 << 22) for number in range(1, 20)]
        buffer = bytearray(1 << 22)
        for number, message in enumerate(messages):
            if world.rank == 0:
                world.send(message, 1)
                continue
            request = world.recv(buffer, 0, async_op=True)
            time.sleep(number * 1e-4)
            del request
            buffer[:] = bytes(len(buffer))
            world.recv(buffer, 0)
            assert buffer == message


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_dropped_receive_gives_its_message_to_the_next(transport):
    run(reuse_the_buffer_of_a_dropped_receive, 2, transport=transport)
