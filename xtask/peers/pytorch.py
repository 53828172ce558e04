"""Times the all-reduce of PyTorch's Gloo back end, in the way of method.h.

Usage: tenon run ... python pytorch.py EMPTY_FOLDER BYTES...
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

BATCHES = 8


def time_batch(size: int) -> float:
    """Returns the slowest rank's mean time for a call, in microseconds."""
    # As many calls as gloo.cc makes.
    calls = 100 if size <= 64 << 10 else 13 if size <= 1 << 20 else 4
    data = (torch.arange(size // 4) % 97 + 1.0) * (-1) ** dist.get_rank()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data)
    mean = torch.tensor([(time.perf_counter() - start) / calls * 1e6])
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean.item())


def main() -> None:
    """Prints "bytes microseconds" for each size, from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(args.folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    for size in args.sizes:
        _warm_up, *batches = (time_batch(size) for _ in range(BATCHES))
        if rank == 0:
            print(size, f"{statistics.median(batches):.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
