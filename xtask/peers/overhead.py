"""Times `dist.all_reduce` on Tenon and on a back end that does nothing, in alternate batches.

Usage: tenon run ... python overhead.py EMPTY_FOLDER BYTES...

The second time is PyTorch's own share, which no back end in Python can avoid. It takes PyTorch
2.14, the first whose `Backend` can be subclassed.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

import method

# The batches are short, so that the machine's speed drifts little within a pair.
PAIRS, CALLS = 101, 300


class Idle(Backend):
    """The cheapest back end that PyTorch accepts."""

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, tensors: object, options: object) -> None:
        """Returns no `Work`, which means that the call is over. A completed one costs more."""


def measure(size: int, tenon: dist.ProcessGroup, idle: dist.ProcessGroup) -> dict[str, float]:
    data = method.checked_data(partial(dist.all_reduce, group=tenon), size)
    calls = [partial(dist.all_reduce, data, group=group) for group in (tenon, idle)]
    _warm_up, *pairs = ([method.time_batch(call, CALLS) for call in calls] for _ in range(PAIRS))
    return {
        "time_us": statistics.median(ours for ours, _ in pairs),
        "idle_us": statistics.median(floor for _, floor in pairs),
        "added_us": statistics.median(ours - floor for ours, floor in pairs),
    }


def main() -> None:
    """Prints a line of JSON for each size, from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    method.join("tenon", args.folder)
    dist.Backend.register_backend(
        "idle", lambda _store, rank, size, _timeout: Idle(rank, size), devices=["cpu"]
    )
    # Neither is the default group, so that PyTorch treats the two alike.
    tenon, idle = (dist.new_group(backend=name) for name in ("tenon", "idle"))
    assert isinstance(tenon, dist.ProcessGroup) and isinstance(idle, dist.ProcessGroup)
    for size in args.sizes:
        figures = measure(size, tenon, idle)
        if dist.get_rank() == 0:
            print(json.dumps(figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
