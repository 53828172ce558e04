"""Checks Tenon with PyTorch's CUDA tensors, on a host with a GPU.

    python gpu_pytorch.py [--seconds 120] [NAME ...]

It needs only PyTorch 2.11 or later and Tenon's wheel. It starts two ranks, which share the first
GPU, and runs the checks whose names contain any NAME, or else all. It exits with 1 if one fails or
the time runs out.
"""

# PyTorch's stubs hide some of its names, and have every call return a work or None.
# mypy: disable-error-code="attr-defined, name-defined, no-untyped-call, union-attr"

import argparse
import faulthandler
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, cast

import tenon
import tenon.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

SIZE = 2
RANK = int(os.environ.get("RANK", 0))
PEER = 1 - RANK
GPU = torch.device("cuda", 0)
TIMEOUT = timedelta(seconds=60)
STORES: list[dist.Store] = []
CHECKS: list[Callable[[], None]] = []


def check(function: Callable[[], None]) -> Callable[[], None]:
    CHECKS.append(function)
    return function


def values(seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small integers on the CPU, whose sums are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 5, shape or (6, 4), generator=generator).to(dtype)


def total(offset: int = 0) -> Tensor:
    return values(offset) + values(offset + 1)


def assert_equal(got: Tensor, expected: Tensor, case: object = "") -> None:
    assert got.cpu().tolist() == expected.tolist(), (case, got.cpu(), expected)


@contextmanager
def raises(kind: type[Exception], words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def new_group() -> dist.ProcessGroup:
    options = tenon.torch.Options(multiprocessors=2)
    return cast(dist.ProcessGroup, dist.new_group(timeout=TIMEOUT, pg_options=options))


@contextmanager
def fresh_group() -> Iterator[dist.ProcessGroup]:
    yield (group := new_group())
    dist.barrier()
    dist.destroy_process_group(group)


def destroy_failed(group: dist.ProcessGroup) -> None:
    dist.barrier()
    with suppress(tenon.Error):
        dist.destroy_process_group(group)


def connect(name: str) -> tenon.Group:
    store = dist.PrefixStore(name, STORES[0])
    return tenon.connect(rank=RANK, size=SIZE, store=store, timeout=TIMEOUT)


@contextmanager
def rank_0_first() -> Iterator[None]:
    """Rank 1 enters only once rank 0 has left, so what rank 0 queues inside cannot run yet.

    Launch none of PyTorch's kernels inside, since loading one may wait for the whole GPU.
    """
    if RANK == 1:
        dist.recv(torch.empty(1), 0)
    yield
    if RANK == 0:
        dist.send(torch.empty(1), 1)


def make_every_collective(lay: Callable[[Tensor], Tensor], async_op: bool) -> list[Tensor]:
    """The results, as they are on the current stream after each call's wait."""
    results: list[Tensor] = []

    def new(seed: int = 9, rows: int = 6) -> Tensor:
        return lay(values(seed, rows, 4))

    def call(function: Callable[..., Any], outputs: Any, *args: Any, **keywords: Any) -> None:
        work = function(outputs, *args, async_op=async_op, **keywords)
        if async_op:
            work.wait()
        results.extend(out.clone() for out in (outputs if isinstance(outputs, list) else [outputs]))

    def gather(outputs: list[Tensor], **keywords: Any) -> Any:
        return dist.gather(new(RANK), outputs or None, 1, **keywords)

    def blocks(seed: int) -> list[Tensor]:
        return [new(seed), new(seed + 2)]

    for op in dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT:
        call(dist.all_reduce, new(RANK), op)
    call(dist.all_reduce, new(RANK), dist._make_nccl_premul_sum(0.5))
    call(dist.all_reduce, new(RANK), dist._make_nccl_premul_sum(new()[0, :1].clone()))
    call(dist.reduce, new(RANK), 1)
    call(dist.broadcast, new(RANK), 1)
    call(dist.all_gather, blocks(9), new(RANK))
    call(dist.all_gather, [new(rows=2), new(rows=5)], new(RANK, 2 + 3 * RANK))
    call(dist.all_gather_into_tensor, new(rows=12), new(RANK))
    call(gather, blocks(9) if RANK == 1 else [])
    call(dist.scatter, new(), blocks(3) if RANK == 1 else None, 1)
    call(dist.reduce_scatter, new(), blocks(RANK))
    call(dist.reduce_scatter_tensor, new(rows=3), new(RANK))
    call(dist.all_to_all, blocks(9), blocks(RANK))
    call(dist.all_to_all_single, new(rows=2 + 8 * RANK), new(RANK), [1 + 4 * RANK] * 2, [1, 5])
    return results


@check
def collectives_give_what_they_give_on_the_cpu() -> None:
    def strided(tensor: Tensor) -> Tensor:
        return torch.stack([tensor, tensor], -1).to(GPU)[..., 0]

    expected = make_every_collective(torch.clone, False)
    for lay in lambda tensor: tensor.to(GPU), strided:
        for async_op in False, True:
            results = make_every_collective(lay, async_op)
            for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
                assert got.is_cuda
                assert_equal(got, wanted, (lay.__name__, async_op, index))


@check
def types_reduce_and_objects_move() -> None:
    for dtype in torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8:
        dist.all_reduce(tensor := values(RANK, dtype=dtype).to(GPU))
        assert_equal(tensor, total().to(dtype), dtype)
    large = values(RANK, 1 << 18).to(GPU)
    dist.all_reduce(large)
    assert torch.equal(large.cpu(), values(0, 1 << 18) + values(1, 1 << 18))
    objects: list[int | None] = [None, None]
    dist.all_gather_object(objects, RANK)
    assert objects == [0, 1]


@check
def wait_orders_the_current_stream_and_does_not_block() -> None:
    tensor, source = values(9).to(GPU), values(RANK).to(GPU)
    copies = [torch.empty_like(tensor) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    dist.all_reduce(tensor, async_op=True).wait()
    torch.cuda.synchronize()
    with rank_0_first():
        with torch.cuda.stream(streams[0]):
            tensor.copy_(source)
            work = dist.all_reduce(tensor, async_op=True)
        with torch.cuda.stream(streams[1]):
            work.wait()
            copies[0].copy_(tensor)
        with torch.cuda.stream(streams[2]):
            copies[1].copy_(work.get_future().wait()[0])
        if RANK == 0:
            # The stream that made the call is free to go on, and those that waited are not.
            streams[0].synchronize()
            assert not (work.is_completed() or streams[1].query() or streams[2].query())
            with raises(tenon.TimeoutError, "has not run"):
                work.wait(timedelta(milliseconds=10))
    dist.barrier()
    assert work.is_completed()
    torch.cuda.synchronize()
    for copy in copies:
        assert_equal(copy, total())


@check
def an_input_is_safe_from_the_allocator_until_it_has_been_read() -> None:
    output, sources = values(9, 12, 4).to(GPU), [values(seed).to(GPU) for seed in (RANK, 9)]
    dist.all_gather_into_tensor(output, sources[1], async_op=True).wait()
    with rank_0_first():
        tensor = sources[0].clone()
        address, alive = tensor.data_ptr(), weakref.ref(tensor)
        future = dist.all_gather_into_tensor(output, tensor, async_op=True).get_future()
        del tensor
        assert sources[1].clone().data_ptr() != address
    future.wait()
    assert_equal(output, torch.cat([values(0), values(1)]))
    dist.barrier()
    assert alive() is None


@check
def coalesced_and_functional_collectives_work() -> None:
    from torch.distributed import _functional_collectives as functional

    tensors = [values(RANK + offset).to(GPU) for offset in (0, 2)]
    with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_equal(tensors[0], total())
    assert_equal(tensors[1], total(2))
    summed = functional.all_reduce(values(RANK).to(GPU), "sum", list(range(SIZE)))
    assert_equal(functional.wait_tensor(summed), total())


@check
def a_cold_ring_of_messages_goes_through() -> None:
    with fresh_group() as group:
        sent, plain = values(RANK).to(GPU), values(9).to(GPU)
        strided = values(9, 6, 4, 2).to(GPU)[..., 0]
        batch = [dist.P2POp(dist.isend, sent, PEER, group, tag) for tag in (1, 2)]
        batch += [dist.P2POp(dist.irecv, strided, PEER, group, 2)]
        batch += [dist.P2POp(dist.irecv, plain, PEER, group, 1)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert_equal(plain, values(PEER))
        assert_equal(strided, values(PEER))
        if RANK == 0:
            dist.send(sent, 1, group)
        else:
            assert dist.recv(sent, group=group) == 0
        assert_equal(sent, values(0))


@check
def a_sparse_tensor_is_reduced() -> None:
    dense = [values(rank) * (values(rank + 2) > 2) for rank in range(SIZE)]
    dist.all_reduce(tensor := dense[RANK].to_sparse().to(GPU))
    assert tensor.is_cuda
    assert_equal(tensor.cpu().to_dense(), dense[0] + dense[1])


@check
def ddp_and_fsdp_train_as_one_process_does() -> None:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def model(seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def train(module: torch.nn.Module, batch: Tensor) -> None:
        for _ in range(3):
            module.zero_grad()
            module(batch).square().mean().backward()
            with torch.no_grad():
                for parameter in module.parameters():
                    parameter.sub_(cast(Tensor, parameter.grad), alpha=0.05)

    train(alone := model(0), torch.cat([values(0), values(1)]))
    for hook in None, allreduce_hook:
        parallel = DistributedDataParallel(model(RANK).to(GPU), device_ids=[0], bucket_cap_mb=1e-5)
        if hook:
            parallel.register_comm_hook(None, hook)
        train(parallel, values(RANK).to(GPU))
        for got, expected in zip(parallel.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-4)
    fully_shard(sharded := model(0).to(GPU), mesh=init_device_mesh("cuda", (SIZE,)))
    train(sharded, values(RANK).to(GPU))
    for got, expected in zip(sharded.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor().cpu(), expected, rtol=1e-3, atol=1e-4)


@check
def the_back_ends_collectives_are_captured_and_replayed() -> None:
    with fresh_group() as group:
        tensor, gathered = values(RANK).to(GPU), values(9, 12, 4).to(GPU)
        copy = torch.empty_like(gathered)

        def step() -> None:
            dist.all_reduce(tensor, group=group)
            dist.all_gather_into_tensor(gathered, tensor, group, async_op=True).wait()
            copy.copy_(gathered)

        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            copy.copy_(gathered)
            for async_op in False, True:
                with raises(tenon.InvalidArgumentError, "before the capture"):
                    dist.all_reduce(tensor, group=group, async_op=async_op)
            with raises(tenon.InvalidArgumentError, "cannot capture"):
                dist.isend(tensor, PEER, group)
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for turn in range(10):
            tensor.copy_(values(RANK + turn))
            # In the later turns, one rank's replay meets the other's eager calls.
            step() if RANK == 1 and turn >= 5 else graph.replay()
            assert_equal(copy, torch.cat([total(turn)] * 2), turn)


@check
def a_later_call_is_never_taken_for_a_refused_one() -> None:
    tensor = values(RANK).to(GPU)
    for problem, refused in {
        "host's memory": partial(dist.all_gather_into_tensor, tensor.repeat(2, 1), values(0)),
        "pass one for each": partial(dist.all_to_all, [tensor], [tensor], async_op=True),
    }.items():
        dist.all_reduce(tensor, group=(group := new_group()))
        dist.barrier(group)
        dist.barrier()
        if RANK == 0:
            with raises(tenon.InvalidArgumentError, problem):
                refused(group=group)
        with raises(tenon.InvalidArgumentError, problem):
            dist.all_reduce(tensor, group=group)
            dist.barrier(group)
        destroy_failed(group)


@check
def a_failure_shows_at_the_next_call() -> None:
    group = new_group()
    dist.all_reduce(values(RANK).to(GPU), group=group)
    with raises(tenon.MismatchError, "all_reduce"):
        dist.all_reduce(values(0, 4 + RANK).to(GPU), group=group, async_op=True).wait()
        torch.cuda.synchronize()
        dist.all_reduce(values(0).to(GPU), group=group)
    destroy_failed(group)


@check
def a_group_of_tenons_own_works_on_the_current_stream() -> None:
    with connect("current stream") as world:
        stream, source = torch.cuda.Stream(), values(RANK).to(GPU)
        world.all_reduce(output := source.clone())
        torch.cuda.synchronize()
        with rank_0_first():
            tensor = source.clone()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                world.all_reduce(tensor)
                output.copy_(tensor)
            address = tensor.data_ptr()
            del tensor
            if RANK == 0:
                # It was made on another stream, so only Tenon can have told the allocator.
                assert source.clone().data_ptr() != address
                assert not stream.query()
        stream.synchronize()
        world.check()
        assert_equal(output, total())


@check
def many_calls_are_queued_ahead_of_the_gpu() -> None:
    """It also prints the host's time for one, which says nothing of the GPU's."""
    with connect("ahead") as world:
        world.all_reduce(tensor := values(RANK).to(GPU), "max")
        times = []
        with rank_0_first():
            for _ in range(100):
                start = time.perf_counter()
                world.all_reduce(tensor, "max")
                times.append(time.perf_counter() - start)
        assert_equal(tensor, values(0).maximum(values(1)))
        world.check()
    if RANK == 0 and "stand-in" not in torch.cuda.get_device_name(GPU):
        print(f"an enqueue from Python takes {statistics.median(times) * 1e6:.1f} µs of the host")


HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 128, 64, 4, 2, 8
LAYER: dict[str, Any] = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": TOKENS}


def normal(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).mul(shape[-1] ** -0.5).bfloat16()


def picks(seed: int) -> list[Tensor]:
    """Tokens, ids and weights, on the CPU."""
    weights, ids = normal(seed + 100, TOKENS, EXPERTS).float().softmax(1).topk(TOP_K)
    return [normal(seed, TOKENS, HIDDEN) * HIDDEN**0.5, ids, weights]


def assert_close(got: Tensor, expected: Tensor, tolerance: float) -> None:
    error = (got.cpu().float() - expected).norm() / expected.norm()
    assert error < tolerance, f"the result is off by {error:.1%}"


def replay(layer: Callable[..., Tensor], expect: Callable[..., Tensor], tolerance: float) -> None:
    """Captures `layer` once it is warm, and replays it on new tokens and picks."""
    inputs = [tensor.to(GPU) for tensor in picks(RANK)]
    assert_close(layer(*inputs), expect(*picks(RANK)), tolerance)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(*inputs)
    assert output.is_cuda and output.dtype == torch.bfloat16
    for turn in range(1, 7):
        fresh = picks(RANK + SIZE * turn)
        for tensor, source in zip(inputs, fresh, strict=True):
            tensor.copy_(source)
        # In the later turns, one rank's replay meets the other's eager calls.
        if RANK == 1 and turn > 4:
            output = layer(*inputs)
        else:
            graph.replay()
        assert_close(output, expect(*fresh), tolerance)


@check
def a_moe_layer_is_captured_and_replayed() -> None:
    up, down = normal(1, EXPERTS, 2 * INNER, HIDDEN), normal(2, EXPERTS, HIDDEN, INNER)

    def expect(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate, rest = torch.einsum("th,tkih->tki", tokens.float(), up[ids].float()).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * rest
        return torch.einsum("tki,tkhi,tk->th", inner, down[ids].float(), weights)

    with connect("layer") as world:
        exchange = tenon.ep.Exchange(
            world, **LAYER, dtype=torch.bfloat16, mode="low-latency", device=GPU
        )
        own = exchange.local_experts
        experts = tenon.moe.Experts(up[own].to(GPU), down[own].to(GPU))
        replay(partial(experts, exchange=exchange), expect, 0.02)
        replay(partial(experts, exchange=exchange, fp8=True), expect, 0.1)
        exchange.check()
        dist.barrier()
    replay(tenon.moe.Experts(up.to(GPU), down.to(GPU)), expect, 0.02)
    tenon.moe.check()


@check
def dispatch_a_grouped_gemm_and_combine_are_captured_and_replayed() -> None:
    matrices = normal(1, EXPERTS, HIDDEN, HIDDEN)

    def expect(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("th,tkih,tk->ti", tokens.float(), matrices[ids].float(), weights)

    with connect("steps") as world:
        exchange = tenon.ep.Exchange(
            world, **LAYER, dtype="bfloat16", mode="low-latency", device="cuda", multiprocessors=2
        )
        own = matrices[exchange.local_experts].to(GPU)

        def layer(*inputs: Tensor, fp8: bool) -> Tensor:
            rows, handle = exchange.dispatch(*inputs, fp8=fp8)
            results = tenon.gemm.grouped(
                rows.values, own, offsets=rows.offsets, counts=rows.counts, scales=rows.scales
            )
            return exchange.combine(handle, results)

        replay(partial(layer, fp8=False), expect, 0.02)
        replay(partial(layer, fp8=True), expect, 0.1)
        exchange.check()
        tenon.gemm.check()
        dist.barrier()


@check
def pytorch_imports_the_result_for_another_librarys_array() -> None:
    class Other:
        def __init__(self, tensor: Tensor) -> None:
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x, matrices = (values(seed, *shape).bfloat16() for seed, shape in [(0, [3, 8]), (1, [1, 8, 8])])
    offsets = torch.tensor([0, 3], dtype=torch.int32)
    others = [Other(tensor.to(GPU)) for tensor in (x, matrices, offsets)]
    result = tenon.gemm.grouped(others[0], others[1], offsets=others[2])
    assert isinstance(result, tenon.GpuArray)
    tensor = torch.from_dlpack(result)
    assert tensor.data_ptr() == result.__cuda_array_interface__["data"][0]
    del result
    tenon.gemm.grouped(Other((x + 1).to(GPU)), others[1], offsets=others[2])
    assert_equal(tensor, (x.float() @ matrices[0].float().T).bfloat16())


def run_rank(folder: str, names: list[str], seconds: float) -> int:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    warnings.simplefilter("ignore", FutureWarning)
    torch.cuda.set_device(GPU)
    STORES.append(dist.FileStore(f"{folder}/store", SIZE))
    dist.init_process_group(
        "tenon", store=STORES[0], rank=RANK, world_size=SIZE, timeout=TIMEOUT, device_id=GPU
    )
    for function in CHECKS:
        if function.__name__ in names:
            try:
                function()
                dist.barrier()
            except BaseException:
                # The ranks are out of step now, so no later check would mean anything.
                print(f"FAILED {function.__name__} on rank {RANK}:", traceback.format_exc())
                sys.stdout.flush()
                os._exit(1)
            if RANK == 0:
                print("ok", function.__name__, flush=True)
    dist.destroy_process_group()
    return 0


def run_all(names: list[str], seconds: float) -> int:
    """Runs the checks on new ranks, and returns 0 if those all end well."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--folder={folder}", f"--seconds={seconds}", *names]
        variables = {"TENON_INTERFACE": "127.0.0.1", "OMP_NUM_THREADS": "1", **os.environ}
        ranks = [
            subprocess.Popen(command, env={**variables, "RANK": str(rank)}) for rank in range(SIZE)
        ]
        # Each rank prints its stack at the deadline, and this leaves it the time for that.
        deadline = time.monotonic() + seconds + 10
        try:
            while time.monotonic() < deadline:
                statuses = [rank.poll() for rank in ranks]
                if any(statuses):
                    print(f"FAILED: the ranks' exit statuses are {statuses}")
                    return 1
                if None not in statuses:
                    return 0
                time.sleep(0.1)
            print(f"FAILED: the ranks did not end within {seconds:g} s")
            return 1
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for all the checks")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts = arguments.names or [""]
    names = [f.__name__ for f in CHECKS if any(part in f.__name__ for part in parts)]
    if not names:
        parser.error("no check has such a name")
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
    if arguments.folder:
        return run_rank(arguments.folder, names, arguments.seconds)
    return run_all(names, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
