"""Times `dist.all_reduce` on Tenon and on two back ends that do nothing, in alternate batches.

Usage: tenon run ... python overhead.py EMPTY_FOLDER BYTES...

Their times are PyTorch's own share, which no back end in Python can avoid. It takes PyTorch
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

# The batches are short, so that the machine's speed drifts little within a turn.
TURNS, CALLS = 101, 300


class Idle(Backend):
    """The cheapest back end that PyTorch accepts."""

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, tensors: object, options: object) -> dist.Work | None:
        """No `Work` means that the call is over."""
        return None


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class IdleWithWork(Idle):
    """Returns a completed `Work`, as Tenon must for the flight recorder to retire the call."""

    done = Done()

    def allreduce(self, tensors: object, options: object) -> dist.Work:
        return self.done


def measure(size: int, groups: list[dist.ProcessGroup]) -> dict[str, float]:
    data = method.checked_data(partial(dist.all_reduce, group=groups[0]), size)
    calls = [partial(dist.all_reduce, data, group=group) for group in groups]
    _warm_up, *turns = ([method.time_batch(call, CALLS) for call in calls] for _ in range(TURNS))
    return {
        "time_us": statistics.median(ours for ours, _, _ in turns),
        "idle_us": statistics.median(floor for _, floor, _ in turns),
        "added_us": statistics.median(ours - floor for ours, floor, _ in turns),
        "added_to_work_us": statistics.median(ours - with_work for ours, _, with_work in turns),
    }


def new_group(name: str, backend: type[Idle] | None = None) -> dist.ProcessGroup:
    if backend is not None:
        dist.Backend.register_backend(
            name, lambda _store, rank, size, _timeout: backend(rank, size), devices=["cpu"]
        )
    group = dist.new_group(backend=name)
    assert isinstance(group, dist.ProcessGroup)
    return group


def main() -> None:
    """Prints a line of JSON for each size, from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()

    method.join("tenon", args.folder)
    # None is the default group, so that PyTorch treats them alike.
    groups = [new_group("tenon"), new_group("idle", Idle), new_group("working", IdleWithWork)]
    for size in args.sizes:
        figures = measure(size, groups)
        if dist.get_rank() == 0:
            print(json.dumps(figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
