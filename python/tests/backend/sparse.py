"""The allreduce of sparse tensors, against that of their dense forms."""

import itertools
import time
from datetime import timedelta

import pytest
import tenon
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from common import RANK, RANKS, SIZE, assert_same, fresh_group, values


def entries(rank, dtype=torch.float32, sparse_dim=1):
    """Rank 0 has none, and the others' repeat and overlap."""
    generator = torch.Generator().manual_seed(rank)
    indices = torch.randint(3, (sparse_dim, 5 * rank), generator=generator)
    numbers = values(rank, dtype, rows=5 * rank) * SIZE
    numbers = numbers if sparse_dim == 1 else numbers[:, 0]
    return torch.sparse_coo_tensor(indices, numbers, (6, 4), check_invariants=True)


def total(*args):
    return sum(entries(rank, *args).to_dense() for rank in RANKS)


def check_sums_and_averages():
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex64]
    for dtype, sparse_dim, async_op in itertools.product(dtypes, [1, 2], [False, True]):
        for op, divisor in (ReduceOp.SUM, 1), (ReduceOp.AVG, SIZE):
            tensor = entries(RANK, dtype, sparse_dim)
            if work := dist.all_reduce(tensor, op, async_op=async_op):
                assert work.get_future().wait()[0].is_sparse
            assert tensor.is_coalesced()
            due = (total(dtype, sparse_dim) / divisor).to(dtype)
            assert_same([tensor.to_dense()], [due], (dtype, sparse_dim, op))


def check_premul_sum_and_no_entries_anywhere():
    dist.all_reduce(scaled := entries(RANK), dist._make_nccl_premul_sum(0.5))
    dist.all_reduce(empty := entries(0))
    assert_same([scaled.to_dense(), empty.to_dense()], [total() / 2, torch.zeros(6, 4)])


def check_it_goes_on_in_the_background_among_other_calls():
    """Rank 0 is held in a receive until the others have finished."""
    sparse, dense = [entries(RANK) for _ in range(4)], values(RANK)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in [*sparse[:2], dense, *sparse[2:]]]
    if RANK == 0:
        dist.recv(torch.ones(1), 1)
    assert all(work.wait() for work in reversed(works))
    if RANK == 1:
        dist.send(torch.ones(1), 0)
    assert_same([tensor.to_dense() for tensor in sparse], [total()] * 4)
    assert_same([dense], [sum(map(values, RANKS))])


def check_ranks_that_differ_in_shape():
    with fresh_group() as group:
        for async_op in False, True:
            tensor = torch.eye(3 if RANK == 1 else 2).to_sparse()
            with pytest.raises(tenon.MismatchError, match="same type and shape"):
                dist.all_reduce(tensor, group=group, async_op=async_op).wait()
            dist.barrier(group)


def check_a_rank_that_destroys_the_group_without_waiting_still_does_its_part():
    group, tensor = dist.new_group(timeout=timedelta(seconds=5)), entries(RANK)
    time.sleep(0.2 if RANK else 0)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if RANK:
        work.wait()
    dist.destroy_process_group(group)
    assert_same([tensor.to_dense()], [total()])
