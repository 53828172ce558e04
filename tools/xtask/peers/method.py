"""The way of timing in method.h, for the drivers that use torch.distributed."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

BATCHES = 8

Call = Callable[[], object]


def join(backend: str, folder: Path) -> None:
    """Makes the default group of the ranks that `tenon run` started. They meet in `folder`."""
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def checked_data(all_reduce: Callable[[torch.Tensor], object], size: int) -> torch.Tensor:
    """Checks one call of `size` bytes, and returns data whose repeated sums stay finite."""
    pattern = torch.arange(size // 4) % 97 + 1.0
    total = pattern.clone()
    all_reduce(total)
    if not torch.equal(total, pattern * dist.get_world_size()):
        raise SystemExit("the sum is wrong")
    return -pattern if dist.get_rank() % 2 else pattern


def calls_in_batch(size: int) -> int:
    """As many all-reduces as gloo.cc makes."""
    return 100 if size <= 64 << 10 else 13 if size <= 1 << 20 else 4


def time_batch(call: Call, calls: int, line_up: Call = dist.barrier) -> float:
    """Returns the slowest rank's mean time for a call, in microseconds."""
    line_up()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    mean = torch.tensor([(time.perf_counter() - start) / calls * 1e6])
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean.item())


def report(size: int, call: Call, calls: int, line_up: Call = dist.barrier) -> None:
    """Times the batches, and prints "size microseconds" from rank 0."""
    _warm_up, *batches = (time_batch(call, calls, line_up) for _ in range(BATCHES))
    if dist.get_rank() == 0:
        print(size, f"{statistics.median(batches):.3f}", flush=True)
