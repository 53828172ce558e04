"""Mistakes raise on every rank, name the rank that made them, and fail no other group."""

import itertools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import tenon.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common import HAS_BACKEND, RANK, RANKS, fresh_group


def check_a_mismatched_shape():
    for async_op in False, True:
        with fresh_group() as group, pytest.raises(tenon.MismatchError, match=r"rank 1\b"):
            dist.all_reduce(
                torch.ones(5 if RANK == 1 else 4), group=group, async_op=async_op
            ).wait()


def check_a_failed_work_says_so():
    with fresh_group() as group:
        work = dist.all_reduce(torch.ones(RANK + 1), group=group, async_op=True)
        with pytest.raises(tenon.MismatchError):
            work.wait()
        assert work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), tenon.MismatchError)


def check_a_mismatched_shape_in_ddp():
    with fresh_group() as group:
        layer = nn.Linear(5 if RANK == 1 else 4, 1)
        module = DistributedDataParallel(layer, process_group=group, init_sync=False)
        with pytest.raises(RuntimeError, match=r"MismatchError.*rank 1\b"):
            module(torch.ones(layer.in_features)).sum().backward()


def check_ddp_times_out_on_a_rank_that_skips_a_step():
    with fresh_group() as group:
        module = DistributedDataParallel(nn.Linear(4, 1), process_group=group)
        group.set_timeout(timedelta(seconds=1))
        if RANK != 1:
            with pytest.raises(RuntimeError, match=r"TimeoutError.*rank 1\b"):
                module(torch.ones(4)).sum().backward()


def check_a_barrier_times_out_and_names_the_missing_rank():
    for async_op in False, True:
        with fresh_group(seconds=600) as group:
            if RANK != 1:
                options = dist.BarrierOptions()
                options.timeout, options.asyncOp = timedelta(seconds=1), async_op
                with pytest.raises(tenon.TimeoutError, match=" timeout ") as caught:
                    group.barrier(opts=options).wait()
                assert list(caught.value.ranks) == [1]


def check_an_allreduce_has_the_timeout_of_its_options():
    with fresh_group(seconds=600) as group:
        options = dist.AllreduceOptions()
        options.timeout, options.asyncOp = timedelta(seconds=0.3), False
        if RANK == 0:
            with pytest.raises(tenon.TimeoutError, match="300ms"):
                group.allreduce([torch.ones(1)], options)


def check_a_monitored_barrier_waits_for_all():
    for late in RANKS:
        dist.barrier()
        start = time.monotonic()
        time.sleep(0.2 if late == RANK else 0)
        dist.monitored_barrier(timeout=timedelta(seconds=20))
        assert time.monotonic() - start > 0.1
    dist.monitored_barrier()


def check_a_monitored_barrier_names_every_missing_rank_however_short_its_timeout():
    for seconds, present in itertools.product([0, 0.001, 0.3], RANKS):
        missing = [rank for rank in RANKS if rank != present]
        with fresh_group(seconds=600) as group:
            if present == RANK:
                words = f"Ranks {missing[0]}, {missing[1]} failed to pass"
                with pytest.raises(tenon.TimeoutError, match=words) as caught:
                    dist.monitored_barrier(group, timedelta(seconds=seconds), wait_all_ranks=True)
                assert list(caught.value.ranks) == missing


def check_an_interrupted_monitored_barrier_lets_no_peer_pass():
    with fresh_group() as group:
        if RANK == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                dist.monitored_barrier(group)
        dist.barrier()
        with pytest.raises(tenon.AbortedError, match="rank 0 raised KeyboardInterrupt"):
            dist.monitored_barrier(group)


def check_a_monitored_barrier_names_no_rank_that_came_and_lets_no_late_one_pass():
    with fresh_group(seconds=600) as group:
        if RANK == 1:
            dist.barrier()
        with pytest.raises(tenon.TimeoutError, match="Rank 1 failed to pass") as caught:
            dist.monitored_barrier(group, timedelta(seconds=1 if RANK == 0 else 20))
        if RANK != 1:
            dist.barrier()
        assert caught.value.ranks == (1,)


def check_a_receive_that_timed_out_takes_no_message():
    with fresh_group(seconds=0.3) as group:
        lost, found = torch.zeros(1), torch.zeros(1)
        if RANK == 0:
            # The exception's traceback keeps the work alive.
            with pytest.raises(tenon.TimeoutError) as _kept:
                dist.recv(lost, 1, group)
        group.set_timeout(timedelta(seconds=5))
        dist.barrier()
        if RANK == 1:
            dist.send(torch.ones(1), 0, group)
        elif RANK == 0:
            dist.recv(found, 1, group)
            assert (lost.item(), found.item()) == (0, 1)


def check_a_reduce_writes_only_to_the_root():
    tensor = torch.ones(2, 3).T
    work = dist.reduce(tensor, 0, async_op=True)
    if RANK != 0:
        tensor.fill_(7)
    work.wait()
    assert tensor.unique().tolist() == [3 if RANK == 0 else 7]


def check_a_new_group_has_its_own_timeout():
    with fresh_group(seconds=0.3) as group, pytest.raises(tenon.TimeoutError, match="300ms"):
        dist.recv(torch.ones(1), group=group)


def check_the_timeout_can_be_changed():
    with fresh_group(seconds=600) as group:
        if HAS_BACKEND:
            dist.set_timeout(timedelta(seconds=0.3), group)
        else:
            group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(tenon.TimeoutError, match="300ms"):
            dist.recv(torch.ones(1), group=group)


def check_bad_options():
    with pytest.raises(TypeError, match="comes from PyTorch"):
        tenon.torch.Options(rank=0)
    with pytest.raises(TypeError, match=r"tenon\.torch\.Options"):
        dist.new_group(pg_options={"transport": "tcp"})
    with pytest.raises(tenon.Error, match="did you mean `transport`"):
        dist.new_group(pg_options=tenon.torch.Options(transprot="tcp"))
    assert "hunter2" not in repr(tenon.torch.Options(secret="hunter2"))
