"""Windows under kills, signals, threads, forks and exits."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import tenon

from ranks import run, start
from test_group_faults import KEPT, outcome, press_ctrl_c, say, until_ctrl_c

on_both_transports = pytest.mark.parametrize("transport", ["shm", "tcp"])


def wait_for_the_victim():
    world = tenon.connect(timeout="1h")
    window = world.window(1, 2, np.int64)
    view = window.view()
    if world.rank == 1:
        for peer in (0, 2):
            window.put_signal(peer, 0, np.array([7]), 0, 1)
        say("ready")
        signal.pause()
    window.wait(1, 0, 1)
    threading.Timer(0.1, say, ["ready"]).start()
    errors = [outcome(window.wait, 1, 1, 1)[:2], outcome(window.put, 1, 0, view)[:2]]
    window.close()

    survivors = world.shrink()
    other, window = 1 - survivors.rank, survivors.window(0, 1, np.int64)
    window.signal(other, 0, 3)
    return errors, view.tolist(), window.wait(other, 0, 1)


@on_both_transports
def test_a_kill_ends_a_wait_and_the_survivors_make_another_window(transport):
    with start(wait_for_the_victim, 3, transport=transport) as ranks:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
        ranks[1].kill()
        for rank in ranks[::2]:
            assert rank.result() == ([(tenon.RankFailedError, (1,))] * 2, [7], 3)


def be_interrupted():
    world = tenon.connect(timeout="1h")
    window, group = world.window(0, 1, "uint8"), world.duplicate()
    if world.rank == 0:
        until_ctrl_c(window.wait, 1, 0, 1)
        until_ctrl_c(group.window, 0, 1, "uint8")
        return window.wait(1, 0, 1)
    kind = outcome(group.recv, bytearray(1))[0]
    window.signal(0, 0, 4)
    return kind


@on_both_transports
def test_ctrl_c_leaves_a_window_usable_but_fails_the_making_of_one(transport):
    with start(be_interrupted, 2, transport=transport) as ranks:
        press_ctrl_c(ranks[0])
        press_ctrl_c(ranks[0])
        assert [rank.result() for rank in ranks] == [4, tenon.AbortedError]


def close_while_waiting():
    world, seen = tenon.connect(timeout="1h"), []
    first, second = world.window(1, 1, "uint8"), world.window(1, 1, "uint8")
    other = 1 - world.rank
    threading.Timer(0.1, lambda: (seen.append(first.view().tolist()), first.close())).start()
    seen.append(outcome(first.wait, other, 0, 1)[2])

    signal.signal(
        signal.SIGALRM, lambda *_: (seen.append(outcome(second.flush)[2]), second.close())
    )
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    seen.append(outcome(second.wait, other, 0, 1)[2])
    world.barrier()
    return seen


def test_another_thread_or_a_signal_handler_can_close_a_window_that_is_waited_on():
    for view, by_thread, in_handler, by_handler in run(close_while_waiting, 2):
        assert view == [0] and "signal handler" in in_handler
        assert "closed" in by_thread and "closed" in by_handler


def put_from_threads():
    world = tenon.connect()
    window, other = world.window(400, 4, np.int64), 1 - world.rank

    def put(thread):
        for step in range(100):
            index = 100 * thread + step
            window.put_signal(other, index, np.array([index]), thread, step + 1)

    threads = [threading.Thread(target=put, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [window.wait(other, number, 100) for number in range(4)], window.view().tolist()


@on_both_transports
def test_threads_take_turns_on_a_window(transport):
    assert run(put_from_threads, 2, transport=transport) == [([100] * 4, list(range(400)))] * 2


def fork_while_waiting():
    world = tenon.connect()
    window, busy = world.window(1, 1, "uint8"), world.window(1, 1, "uint8")
    other, view = 1 - world.rank, window.view()
    threading.Thread(target=lambda: outcome(busy.wait, other, 0, 1), daemon=True).start()
    time.sleep(0.05)
    if (child := os.fork()) == 0:
        for call in (window.flush, window.view, busy.flush, lambda: window.put(-1, 0, None)):
            assert "parent process" in outcome(call)[2]
        window.close()
        busy.close()
        del window
        sys.exit(int(view[0]))
    status = os.waitpid(child, 0)[1]
    world.barrier()
    window.put_signal(other, 0, b"\5", 0, 1)
    return status, window.wait(other, 0, 1), view.tolist()


@on_both_transports
def test_a_forked_child_is_refused_and_its_exit_disturbs_nobody(transport):
    assert run(fork_while_waiting, 2, transport=transport) == [(0, 1, [5])] * 2


def leave_after_a_put(how):
    world, count = tenon.connect(), 1 << 22
    window = world.window(count, 2, np.uint8)
    view = window.view()
    if world.rank == 1:
        window.wait(0, 0, 1)
        return int(view.sum()), outcome(window.wait, 0, 1, 1)[:2]
    view[:] = 1
    window.put_signal(1, 0, range(count), 0, 1)
    if how == "exit":
        KEPT.extend([window, view])
        threading.Thread(target=lambda: window.wait(1, 0, 1), daemon=True).start()
        time.sleep(0.1)
    else:
        window.close()
        world.close()
        # The peer must hear that this rank has left, though the view lives on.
        input()
    return int(view.sum())


@on_both_transports
@pytest.mark.parametrize("how", ["close", "exit"])
def test_a_rank_that_leaves_delivers_its_puts_and_ends_later_waits(transport, how):
    with start(leave_after_a_put, 2, how, transport=transport) as (leaver, peer):
        assert peer.result() == (1 << 22, (tenon.RankFailedError, (0,)))
        leaver.communicate("\n")
        assert (leaver.result(), leaver.finish()[1]) == (1 << 22, "")
