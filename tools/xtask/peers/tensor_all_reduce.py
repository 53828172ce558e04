"""Times an all-reduce of a PyTorch tensor that bypasses torch.distributed, in the way of method.h.

Usage: tenon run ... python tensor_all_reduce.py deepspeed|tenon EMPTY_FOLDER BYTES...

Gloo collects the times for both contenders, and is idle while they run.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist

import method

AllReduce = Callable[[torch.Tensor], object]


def load_deepspeed() -> ModuleType:
    """Returns DeepSpeed's shared-memory operator, which the first call compiles."""
    # A build suits only the PyTorch that it was made for, so it stays in that environment.
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=f"{sys.prefix}/extensions")
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

        operator: ModuleType = ShareMemCommBuilder().load(verbose=False)
    return operator


@contextlib.contextmanager
def from_deepspeed(folder: Path) -> Iterator[AllReduce]:
    operator, rank, ranks = load_deepspeed(), dist.get_rank(), dist.get_world_size()
    # DeepSpeed uses the address and port only to name a file for each rank, which it never
    # removes. The folder's name makes those of this run unique.
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="tenon", MASTER_PORT=folder.name)
    file = Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_tenon_{folder.name}_{rank}")
    dist.barrier()
    try:
        operator.initialize(ranks, rank)
        dist.barrier()
    finally:
        # Every rank has mapped it by now, so a rank that is killed later leaves nothing behind.
        file.unlink()
    yield torch.ops.deepspeed.inference_all_reduce_


@contextlib.contextmanager
def from_tenon(_folder: Path) -> Iterator[AllReduce]:
    import tenon

    with tenon.connect() as group:
        yield group.all_reduce


def main() -> None:
    """Prints "size microseconds" for each size, from rank 0."""
    contenders = {"deepspeed": from_deepspeed, "tenon": from_tenon}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=contenders)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    method.join("gloo", args.folder)
    with contenders[args.contender](args.folder) as all_reduce:
        # DeepSpeed spins without yielding, so it would lose whole time slices on a shared core.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[dist.get_rank() % len(cores)]])
        # Ranks leave Gloo's barrier further apart than a batch of small calls is long.
        line_up = partial(all_reduce, torch.zeros(2))
        for size in args.sizes:
            call = partial(all_reduce, method.checked_data(all_reduce, size))
            method.report(size, call, method.calls_in_batch(size), line_up)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
