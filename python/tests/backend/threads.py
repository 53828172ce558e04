"""Sends and receives go through while another thread waits on the same group."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from common import RANK, SIZE, fresh_group


def beside(first, second):
    """Calls `second` once another thread has had the time to block in `first`."""
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(first)
        time.sleep(0.2)
        second()
        blocked.result()


def check_a_message_beside_a_collective():
    for mine, theirs in (dist.send, dist.recv), (dist.recv, dist.send):
        # It is too large to be sent before it is received.
        ones, message = torch.ones(4), torch.full([1 << 20], float(RANK))
        with fresh_group(seconds=10) as group:
            if RANK == 0:
                beside(
                    lambda t=ones, g=group: dist.all_reduce(t, group=g),
                    lambda call=mine, t=message, g=group: call(t, 1, g),
                )
            else:
                if RANK == 1:
                    theirs(message, 0, group)
                dist.all_reduce(ones, group=group)
        assert ones.eq(SIZE).all()
        assert RANK == 2 or message.eq(0 if mine is dist.send else 1).all()


def check_a_collective_beside_a_receive():
    ones, message = torch.ones(4), torch.tensor(RANK)
    with fresh_group(seconds=10) as group:
        if RANK == 0:
            beside(lambda: dist.recv(message, 1, group), lambda: dist.all_reduce(ones, group=group))
            assert message == 1
        else:
            dist.all_reduce(ones, group=group)
            if RANK == 1:
                dist.send(message, 0, group)
    assert ones.eq(SIZE).all()
