"""Training on three ranks gives what one process gives on the whole batch."""

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from common import RANK, SIZE, assert_same, fresh_group, values


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 50), nn.Linear(50, 2)).double()


def train(module, part):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(1)
    for batch in torch.randn(4, SIZE, 5, 8, dtype=torch.float64):
        optimizer.zero_grad()
        (module(batch[part]) - batch[part][..., :2]).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters()]


def assert_trains_as_one_process(module):
    torch.testing.assert_close(train(module, RANK), train(model(), ...), rtol=1e-10, atol=1e-12)


def check_ddp():
    for keywords in {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}:
        with fresh_group() as group:
            # Each rank starts from other weights, until DDP sends it those of rank 0.
            assert_trains_as_one_process(
                DistributedDataParallel(
                    model(RANK), process_group=group, bucket_cap_mb=0.001, **keywords
                )
            )


def check_fsdp2():
    mesh, module = init_device_mesh("cpu", (SIZE,)), model()
    for part in module[0], module[2], module:
        fully_shard(part, mesh=mesh)
    assert_trains_as_one_process(module)


def check_fsdp2_loads_a_checkpoint_from_one_rank():
    module = fully_shard(model(1), mesh=init_device_mesh("cpu", (SIZE,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(module, model().state_dict() if RANK == 0 else {}, options=options)
    assert_same([p.full_tensor() for p in module.parameters()], model().parameters())


def check_dtensor_on_a_mesh_of_two_dimensions():
    mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("rows", "columns"))["rows"]
    assert mesh.get_group().name() == "tenon"
    rows = distribute_tensor(values(RANK), mesh, [Shard(0)])
    columns = rows.redistribute(placements=[Shard(1)])
    partial = DTensor.from_local(values(0), mesh, [Partial()])
    summed = [partial.redistribute(placements=[to]) for to in (Replicate(), Shard(0))]
    got = [tensor.full_tensor() for tensor in [rows, columns, *summed]]
    assert_same(got, [values(0), values(0), values(0) * SIZE, values(0) * SIZE])
