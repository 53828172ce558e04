"""Mistakes raise on every rank, name the rank that made them, and fail no other group."""

from datetime import timedelta

import pytest
import tenon.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common import RANK, RANKS, fresh_group


def assert_refused(call, words):
    """Rank 1 makes `call`, while the others wait for it in a barrier."""
    with fresh_group() as group:
        if RANK == 1:
            with pytest.raises((tenon.InvalidArgumentError, ValueError, TypeError), match=words):
                call(group)
        else:
            with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
                dist.barrier(group)
            assert list(caught.value.ranks) == [1]


def check_tensors_that_are_not_dense_or_on_the_cpu():
    for tensor, words in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.eye(2).to_sparse_csr(), "sparse"),
        (torch.ones(2, 2, device="meta").T, "meta"),
    ]:
        assert_refused(lambda group, t=tensor: dist.all_reduce(t, group=group), words)
        assert_refused(lambda group, t=tensor: dist.all_gather([t] * 3, t, group, True), words)
        assert_refused(lambda group, t=tensor: dist.send(t, 0, group), words)


def check_unsupported_types_and_operations():
    for tensor, op, words in [
        (torch.ones(2).to(torch.float8_e4m3fn), dist.ReduceOp.SUM, "float8_e4m3fn"),
        (torch.ones(2), dist.ReduceOp.BAND, "bit-and"),
        (torch.ones(2), dist._make_nccl_premul_sum(2.0), "PREMUL_SUM"),
    ]:
        assert_refused(lambda group, t=tensor, op=op: dist.all_reduce(t, op, group), words)


def check_wrong_lists_lengths_and_splits():
    four, uneven = torch.ones(4), [torch.ones(rank + 1) for rank in RANKS]
    assert_refused(lambda group: dist.all_gather([four], four, group), "1 tensors, for 3 ranks")
    assert_refused(lambda group: dist.all_gather_into_tensor(torch.ones(5), four, group), "has 5")
    assert_refused(lambda group: dist.all_to_all_single(four, four, group=group), "4 rows")
    assert_refused(lambda group: dist.gather(torch.ones(2), uneven, 1, group), "one length")
    assert_refused(lambda group: dist.all_reduce(four.expand(2, 4), group=group), "share memory")
    assert_refused(lambda group: dist.recv(four.expand(2, 4), 0, group), "share memory")


def check_a_mismatched_shape():
    for async_op in False, True:
        with fresh_group() as group, pytest.raises(tenon.MismatchError, match=r"rank 1\b"):
            dist.all_reduce(
                torch.ones(5 if RANK == 1 else 4), group=group, async_op=async_op
            ).wait()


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
                with pytest.raises(tenon.TimeoutError) as caught:
                    dist.barrier(group, async_op, timeout=timedelta(seconds=1)).wait()
                assert list(caught.value.ranks) == [1]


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


def check_bad_options():
    with pytest.raises(TypeError, match="comes from PyTorch"):
        tenon.torch.Options(rank=0)
    with pytest.raises(TypeError, match=r"tenon\.torch\.Options"):
        dist.new_group(pg_options={"transport": "tcp"})
    with pytest.raises(tenon.Error, match="did you mean `transport`"):
        dist.new_group(pg_options=tenon.torch.Options(transprot="tcp"))
    assert "hunter2" not in repr(tenon.torch.Options(secret="hunter2"))
