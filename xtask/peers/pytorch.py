"""Times torch.distributed on one back end, in the way of method.h.

Usage: tenon run ... python pytorch.py gloo|tenon all-reduce|ddp EMPTY_FOLDER SIZE...

A size is the bytes of an all-reduce, or the rows in each rank's batch.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

BATCHES = 8
# Six square layers of this width have 25.2 million parameters.
LAYERS, WIDTH = 6, 2048

Job = tuple[Callable[[], object], int]


def all_reduce(size: int) -> Job:
    """Returns a call whose result has been checked, and how many of it make a batch."""
    pattern = torch.arange(size // 4) % 97 + 1.0
    total = pattern.clone()
    dist.all_reduce(total)
    if not torch.equal(total, pattern * dist.get_world_size()):
        raise SystemExit("the sum is wrong")
    data = pattern * (-1) ** dist.get_rank()
    # As many calls as gloo.cc makes.
    return lambda: dist.all_reduce(data), 100 if size <= 64 << 10 else 13 if size <= 1 << 20 else 4


def ddp(rows: int) -> Job:
    """The same for a whole step of training: forward, backward and the optimiser."""
    torch.manual_seed(dist.get_rank())
    blocks = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(LAYERS)]
    network = torch.nn.Sequential(*(layer for block in blocks for layer in block))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(rows, WIDTH)

    def step() -> None:
        optimiser.zero_grad()
        model(inputs).square().mean().backward()
        optimiser.step()

    step()
    mine = torch.stack([parameter.detach().sum() for parameter in model.parameters()])
    first = mine.clone()
    dist.broadcast(first, 0)
    if not torch.equal(mine, first):
        raise SystemExit("the ranks' models differ")
    return step, 2


def time_batch(call: Callable[[], object], calls: int) -> float:
    """Returns the slowest rank's mean time for a call, in microseconds."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    mean = torch.tensor([(time.perf_counter() - start) / calls * 1e6])
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean.item())


def main() -> None:
    """Prints "size microseconds" for each size, from rank 0."""
    jobs = {"all-reduce": all_reduce, "ddp": ddp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(args.folder / "store"), ranks)
    dist.init_process_group(args.backend, store=store, rank=rank, world_size=ranks)
    for size in args.sizes:
        job = jobs[args.job](size)
        _warm_up, *batches = (time_batch(*job) for _ in range(BATCHES))
        if rank == 0:
            print(size, f"{statistics.median(batches):.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
