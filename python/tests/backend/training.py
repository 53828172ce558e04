"""Training on three ranks gives what one process gives on the whole batch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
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


def check_ddp_over_a_sparse_embedding_of_which_one_rank_uses_nothing():
    ids = torch.zeros(4, dtype=torch.long) if RANK == 0 else torch.tensor([0, RANK, 5, 5])

    def gradient(sparse):
        torch.manual_seed(0)
        module = DistributedDataParallel(nn.Embedding(10, 4, sparse=sparse, padding_idx=0))
        module(ids).square().sum().backward()
        assert module.module.weight.grad.is_sparse == sparse
        return module.module.weight.grad.to_dense()

    torch.testing.assert_close(gradient(True), gradient(False))


def check_ddp_with_pytorchs_own_hooks():
    def gradients(hook=None, state=None):
        module = DistributedDataParallel(model().float())
        if hook:
            module.register_comm_hook(state, hook)
        for _ in range(4):
            module.zero_grad()
            module(torch.full([8], RANK / 4)).sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    halved = gradients(default_hooks.fp16_compress_hook)
    torch.testing.assert_close(halved, gradients(), rtol=5e-3, atol=1e-3)
    # Each rank's gradients have rank one, so their sum loses nothing at rank three.
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=SIZE, start_powerSGD_iter=2)
    low_rank = gradients(powerSGD_hook.powerSGD_hook, state)
    torch.testing.assert_close(low_rank, gradients(), rtol=1e-2, atol=1e-3)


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
    assert dist.get_backend(mesh.get_group()) == "tenon"
    rows = distribute_tensor(values(RANK), mesh, [Shard(0)])
    columns = rows.redistribute(placements=[Shard(1)])
    partial = DTensor.from_local(values(0), mesh, [Partial()])
    summed = [partial.redistribute(placements=[to]) for to in (Replicate(), Shard(0))]
    got = [tensor.full_tensor() for tensor in [rows, columns, *summed]]
    assert_same(got, [values(0), values(0), values(0) * SIZE, values(0) * SIZE])
