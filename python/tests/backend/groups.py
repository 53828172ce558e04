"""Subgroups, options, and making the default group again. These replace the default group."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import tenon.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from common import RANK, RANKS, SIZE, fresh_group


def assert_works(group, ranks=RANKS, transport="shm"):
    dist.all_gather(members := [torch.tensor(0) for _ in ranks], torch.tensor(RANK), group)
    assert members == list(ranks)
    peers = [peer for peer in range(len(ranks)) if peer != group.rank()]
    assert all(group._group.transport(peer) == transport for peer in peers)


def start_again(backend, **keywords):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(backend, timeout=timedelta(seconds=30), **keywords)


def check_subgroups_share_the_connections_of_the_world():
    with mock.patch("tenon.connect", side_effect=AssertionError("connected anew")):
        for ranks in [0, 2], [2, 1, 0], [1], [0, 2]:
            group = dist.new_group(ranks, sort_ranks=False)
            if RANK in ranks:
                assert_works(group, ranks)


def check_members_alone_can_make_a_subgroup_again_and_again():
    for _ in range(3 if RANK else 0):
        group = dist.new_group([1, 2], use_local_synchronization=True)
        assert_works(group, [1, 2])
        dist.destroy_process_group(group)


def check_other_options_connect_anew():
    with fresh_group(pg_options=tenon.torch.Options(transport="tcp")) as group:
        assert_works(group, transport="tcp")


def check_a_device_mesh_takes_options():
    override = {"rows": tenon.torch.Options(transport="tcp")}
    mesh = init_device_mesh("cpu", (SIZE,), mesh_dim_names=("rows",), backend_override=override)
    assert_works(mesh.get_group(), transport="tcp")


def check_subgroups_inherit_the_options_of_a_second_default_group():
    start_again("tenon", pg_options=tenon.torch.Options(transport="tcp"))
    assert_works(dist.group.WORLD, transport="tcp")
    assert_works(dist.new_group(), transport="tcp")


def check_variables_choose_the_transport_but_not_the_place():
    with mock.patch.dict(os.environ, TENON_TRANSPORT="tcp", TENON_RANK="7", TENON_SIZE="9"):
        start_again("tenon")
    assert_works(dist.group.WORLD, transport="tcp")


def check_a_subgroup_of_a_gloo_world():
    # Gloo would find the addresses of the first subgroups in the store.
    store = dist.FileStore(os.path.join(os.environ["OUT"], "store"), SIZE)
    start_again("gloo", store=store, rank=RANK, world_size=SIZE)
    group = dist.new_group([1, 2], backend="tenon")
    if RANK:
        assert_works(group, [1, 2])


def check_an_abort_reaches_the_peers():
    start_again("tenon")
    if RANK == 1:
        dist.distributed_c10d._abort_process_group()
    else:
        with pytest.raises(tenon.AbortedError, match=r"rank 1\b"):
            dist.barrier()
        dist.destroy_process_group()
    dist.init_process_group("tenon", timeout=timedelta(seconds=30))
    assert_works(dist.group.WORLD)
