"""Times PyTorch's grouped GEMM on the CPU, or on the first GPU.

Usage: python grouped_gemm.py [--cuda] f32|bf16 GROUPS N K THREADS ROWS_PER_GROUP...
"""

import argparse
import itertools
import statistics
import time

import torch
from torch import Tensor

CALLS = 6
# As in `tenon bench grouped-gemm --device cuda`.
GPU_WARM_UP, GPU_CALLS = 5, 21
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def time_call(inputs: Tensor, weights: Tensor, ends: Tensor) -> float:
    """Returns the time of one call, in microseconds."""
    start = time.perf_counter()
    torch._grouped_mm(inputs, weights, ends)
    return (time.perf_counter() - start) * 1e6


def time_on_cpu(inputs: Tensor, weights: Tensor, ends: Tensor) -> list[float]:
    """Returns the times of the calls after the first, in microseconds."""
    return [time_call(inputs, weights, ends) for _ in range(CALLS)][1:]


def time_on_gpu(inputs: Tensor, weights: Tensor, ends: Tensor) -> list[float]:
    """Returns the times of warm calls that are queued back to back, in microseconds."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(GPU_WARM_UP + GPU_CALLS)]  # type: ignore[no-untyped-call]
    for event in events:
        torch._grouped_mm(inputs, weights, ends)
        event.record()
    torch.cuda.synchronize()
    return [a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(events[GPU_WARM_UP - 1 :])]


def main() -> None:
    """Prints "rows microseconds" for each number of rows in a group."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("dtype", choices=DTYPES)
    for name in ("groups", "n", "k", "threads"):
        parser.add_argument(name, type=int)
    parser.add_argument("rows", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    device, measure = ("cuda", time_on_gpu) if args.cuda else ("cpu", time_on_cpu)

    def random(rows: int) -> Tensor:
        return torch.empty(rows, args.k, dtype=DTYPES[args.dtype], device=device).uniform_(-1, 1)

    # Copies of one matrix take as much memory as random ones, and far less time to make.
    weights = random(args.n).repeat(args.groups, 1, 1).transpose(1, 2)
    for rows in args.rows:
        ends = (torch.arange(1, args.groups + 1, device=device) * rows).int()
        times = measure(random(args.groups * rows), weights, ends)
        print(rows, f"{statistics.median(times):.3f}", flush=True)


if __name__ == "__main__":
    main()
