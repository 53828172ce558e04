"""A call that Tenon cannot make raises at once. It fails the group only if a peer does make it."""

import pytest
import tenon
import torch
import torch.distributed as dist

from common import RANK, RANKS, SIZE, fresh_group


def assert_usable(group):
    dist.all_reduce(total := torch.tensor(RANK), group=group)
    assert total == sum(RANKS)


def assert_refused(call, words, root=None):
    """All ranks make `call`, unless it is wrong only on a `root`. Then rank 1 makes it alone."""
    with fresh_group() as group:
        if root is None:
            with pytest.raises(tenon.InvalidArgumentError, match=words):
                call(group)
            assert_usable(group)
        with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
            call(group) if RANK == 1 else dist.barrier(group)
        assert caught.value.ranks == (1,)


def check_sparse_tensors_outside_a_sum():
    sparse = torch.eye(2).to_sparse()
    assert_refused(lambda group: dist.all_reduce(sparse, dist.ReduceOp.MAX, group), "to_dense")
    calls = [
        lambda group: dist.all_reduce(torch.eye(2).to_sparse_csr(), group=group),
        lambda group: dist.broadcast(sparse, 0, group),
        lambda group: dist.all_gather([sparse] * SIZE, sparse, group, True),
        lambda group: dist.send(sparse, (RANK + 1) % SIZE, group),
    ]
    with fresh_group() as group:
        for call in calls:
            # PyTorch's dispatcher may refuse it before Tenon can.
            with pytest.raises(RuntimeError, match=r"(?i)sparse"):
                call(group)
        assert_usable(group)


def check_unsupported_types_and_operations():
    for tensor, op, words in [
        (torch.ones(2).to(torch.float8_e4m3fn), dist.ReduceOp.SUM, "float8_e4m3fn"),
        (torch.ones(2), dist.ReduceOp.BAND, "bit-and"),
        (torch.ones(2).long(), dist._make_nccl_premul_sum(2.0), "PREMUL_SUM takes floats"),
    ]:
        for async_op in False, True:
            assert_refused(
                lambda group, t=tensor, op=op, a=async_op: dist.all_reduce(t, op, group, a), words
            )


def check_wrong_lists_lengths_and_splits():
    four, uneven = torch.ones(4), [torch.ones(rank + 1) for rank in RANKS]
    assert_refused(lambda group: dist.all_gather([four], four, group), "1 tensors, for 3 ranks")
    assert_refused(lambda group: dist.all_gather_into_tensor(torch.ones(5), four, group), "has 5")
    assert_refused(lambda group: dist.all_to_all_single(four, four, group=group), "4 rows")
    assert_refused(lambda group: dist.gather(torch.ones(2), uneven, 1, group), "one length", 1)
    assert_refused(lambda group: dist.all_reduce(four.expand(2, 4), group=group), "share memory")


def check_a_refused_send_or_receive_concerns_no_other_rank():
    with fresh_group() as group:
        if RANK == 1:
            with pytest.raises(tenon.InvalidArgumentError, match="share memory"):
                dist.recv(torch.ones(4).expand(2, 4), 0, group)
            with pytest.raises(tenon.InvalidArgumentError, match="`tag`"):
                dist.send(torch.ones(1), 0, group, tag=-1)
        assert_usable(group)


def check_the_call_after_a_refusal_is_never_taken_for_the_refused_one():
    for length in 1, 1 << 18:
        with fresh_group() as group:
            if RANK == 1:
                with pytest.raises(tenon.InvalidArgumentError):
                    dist.all_reduce(torch.ones(length), dist.ReduceOp.BAND, group)
            with pytest.raises(
                (tenon.InvalidArgumentError, tenon.MismatchError), match=r"rank 1\b"
            ):
                dist.all_reduce(torch.ones(length), group=group)


def check_refusals_among_calls_in_flight():
    with fresh_group() as group:
        tensors, works = [torch.ones(1 << power) for power in range(20)], []
        for tensor in tensors:
            works.append(dist.all_reduce(tensor, group=group, async_op=True))
            with pytest.raises(tenon.InvalidArgumentError):
                dist.all_reduce(tensor, dist.ReduceOp.BOR, group)
        assert all(work.wait() for work in works)
        assert all(tensor.eq(SIZE).all() for tensor in tensors)
