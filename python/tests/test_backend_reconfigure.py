"""PyTorch's calls for fault tolerance, with the handles passed round by the test."""

import inspect
import json
import os
import sys
from datetime import timedelta

import pytest
import tenon
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from ranks import start

pytestmark = pytest.mark.skipif(
    "enable_reconfigure" not in inspect.signature(dist.init_process_group).parameters,
    reason="needs PyTorch with the reconfigure calls",
)


def work():
    """This rank's place, and what three ways of summing the ranks plus one give."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own = torch.tensor([rank + 1.0])
    gathered = functional.all_gather_tensor(own, 0, dist.group.WORLD) + 0
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(own).sum().backward()
    dist.all_reduce(own)
    return [rank, size, own.item(), gathered.sum().item(), size * model.module.weight.grad.item()]


def obey(path):
    """Answers each line of its input, a uuid and handles or else nothing, with one of JSON."""
    place = {"rank": int(os.environ["TENON_RANK"]), "world_size": 3}
    store = dist.FileStore(path, -1)
    dist.init_process_group("tenon", store=store, enable_reconfigure=True, **place)
    assert dist._supports_reconfigure() and dist.get_backend() == "tenon"
    for line in sys.stdin:
        try:
            if order := json.loads(line):
                uuid, handles, is_set, seconds = order
                handles, timeout = set(handles) if is_set else handles, timedelta(seconds=seconds)
                dist._reconfigure(uuid, handles, timeout=timeout).wait()
            outcome = work()
        except RuntimeError as error:
            outcome = str(error)
        print(json.dumps([outcome, dist._get_reconfigure_handle()]), flush=True)
    dist.destroy_process_group()


def ask(ranks, *order):
    for rank in ranks:
        print(json.dumps(order), file=rank.stdin, flush=True)
    outcomes, handles = zip(*(json.loads(rank.stdout.readline()) for rank in ranks), strict=True)
    return list(outcomes), list(handles)


def sums(size):
    total = size * (size + 1) / 2
    return [[rank, size, total, total, pytest.approx(total)] for rank in range(size)]


def test_a_group_loses_rank_0_and_takes_its_replacement(tmp_path):
    with start(obey, 3, str(tmp_path / "store")) as ranks:
        outcomes, handles = ask(ranks)
        assert all("_reconfigure first" in outcome for outcome in outcomes), outcomes
        outcomes, handles = ask(ranks, 1, handles, True, 60)
        assert outcomes == sums(3)

        with ranks[0].replaced() as replacement:
            survivors = ranks[1:]
            outcomes, _ = ask(survivors)
            assert all("rank 0 (" in outcome for outcome in outcomes), outcomes
            outcomes, handles = ask(survivors, 2, handles[1:], False, 60)
            assert outcomes == sums(2)

            for order, words in [
                ((2, handles, False, 60), "has been used"),
                ((3, handles[1:], False, 60), "this process's included"),
                ((4, handles, False, 0.3), "never arrived"),
            ]:
                assert words in ask(survivors[:1], *order)[0][0]
            assert ask(survivors)[0] == sums(2)

            everyone = [*survivors, replacement]
            assert ask(everyone, 5, handles + ask([replacement])[1], False, 60)[0] == sums(3)
            for rank in everyone:
                rank.stdin.close()
            assert [rank.result() for rank in everyone] == [None] * 3


def test_a_group_that_was_not_made_for_it_says_how_to_make_one():
    dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert not dist._supports_reconfigure()
        with pytest.raises(tenon.UnavailableError, match="enable_reconfigure=True"):
            dist._get_reconfigure_handle()
    finally:
        dist.destroy_process_group()
