"""Times torch.distributed on one back end, in the way of method.h.

Usage: tenon run ... python pytorch.py gloo|tenon all-reduce|ddp EMPTY_FOLDER SIZE...

A size is the bytes of an all-reduce, or the rows in each rank's batch.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import method

# Six square layers of this width have 25.2 million parameters.
LAYERS, WIDTH = 6, 2048

Job = tuple[method.Call, int]


def all_reduce(size: int) -> Job:
    """Returns a call whose result has been checked, and how many of it make a batch."""
    data = method.checked_data(dist.all_reduce, size)
    return lambda: dist.all_reduce(data), method.calls_in_batch(size)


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


def main() -> None:
    """Prints "size microseconds" for each size, from rank 0."""
    jobs = {"all-reduce": all_reduce, "ddp": ddp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    method.join(args.backend, args.folder)
    for size in args.sizes:
        method.report(size, *jobs[args.job](size))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
