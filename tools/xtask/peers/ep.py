"""Times MoE dispatch and combine as frameworks do them without a library for it: PyTorch permutes
the rows, and an all-to-all moves them. The shape is the default of `tenon bench ep`.

Usage: mpirun ... python ep.py gloo|mpi EMPTY_FOLDER TOKENS...
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
WORLD = MPI.COMM_WORLD

# Takes rows, how many go to each rank, and how many come from each.
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]


def over_gloo(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """The all-to-all of PyTorch's Gloo back end."""
    output = rows.new_empty((sum(received), rows.shape[1]))
    dist.all_to_all_single(output, rows, received, sent)
    return output


def over_mpi(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Open MPI's all-to-all, on the tensors' own memory."""
    output = rows.new_empty((sum(received), rows.shape[1]))
    width = rows.shape[1] * rows.element_size()
    WORLD.Alltoallv(
        [rows.view(torch.uint8).numpy(), [count * width for count in sent]],
        [output.view(torch.uint8).numpy(), [count * width for count in received]],
    )
    return output


@dataclass
class Routing:
    """What combine needs to undo a dispatch."""

    sending_order: Tensor
    grouping_order: Tensor
    sent: list[int]
    received: list[int]


def dispatch(all_to_all: AllToAll, tokens: Tensor, ids: Tensor) -> tuple[Tensor, Routing]:
    """Returns the rows for this rank's experts, grouped by expert."""
    local, ones = EXPERTS // WORLD.size, [1] * WORLD.size
    order = ids.flatten().argsort(stable=True)
    leaving = ids.flatten().bincount(minlength=EXPERTS).view(WORLD.size, local)
    arriving = all_to_all(leaving, ones, ones)
    sent, received = leaving.sum(1).tolist(), arriving.sum(1).tolist()
    rows = all_to_all(tokens.index_select(0, order // TOP_K), sent, received)
    experts = torch.arange(local).repeat(WORLD.size).repeat_interleave(arriving.flatten())
    grouping = experts.argsort(stable=True)
    return rows.index_select(0, grouping), Routing(order, grouping, sent, received)


def combine(all_to_all: AllToAll, rows: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    """Returns the weighted sum of each token's rows."""
    rows = rows.index_select(0, routing.grouping_order.argsort())
    rows = all_to_all(rows, routing.received, routing.sent)
    rows = rows.index_select(0, routing.sending_order.argsort()).view(-1, TOP_K, HIDDEN)
    return (rows * weights.bfloat16()[:, :, None]).sum(1)


def time_round(all_to_all: AllToAll, tokens: Tensor) -> list[float]:
    """Returns the slowest rank's time for each phase, in microseconds."""
    weights, ids = torch.rand(len(tokens), EXPERTS).topk(TOP_K)
    WORLD.Barrier()
    start = time.perf_counter()
    rows, routing = dispatch(all_to_all, tokens, ids)
    dispatch_time = time.perf_counter() - start
    WORLD.Barrier()
    start = time.perf_counter()
    output = combine(all_to_all, rows, routing, weights)
    combine_time = time.perf_counter() - start
    due = tokens[::16].float() * weights[::16].sum(1, keepdim=True)
    torch.testing.assert_close(output[::16].float(), due, rtol=0.05, atol=0.05)
    return [WORLD.allreduce(seconds * 1e6, MPI.MAX) for seconds in (dispatch_time, combine_time)]


def main() -> None:
    """Prints "tokens microseconds" for each count, from rank 0: the sum of the phases' medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mover", choices=["gloo", "mpi"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("counts", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(WORLD.rank)
    if args.mover == "gloo":
        store = dist.FileStore(str(args.folder / "store"), WORLD.size)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
    all_to_all = over_gloo if args.mover == "gloo" else over_mpi
    for count in args.counts:
        tokens = torch.randn(count, HIDDEN).bfloat16()
        # A large round takes seconds, most of them in allocation, which never warms up.
        warm_ups, timed = (4, 9) if count <= 256 else (1, 2)
        rounds = [time_round(all_to_all, tokens) for _ in range(warm_ups + timed)][warm_ups:]
        total = sum(statistics.median(phase) for phase in zip(*rounds, strict=True))
        if WORLD.rank == 0:
            print(count, f"{total:.3f}", flush=True)
    if args.mover == "gloo":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
