"""Times PyTorch's grouped GEMM on the CPU.

Usage: python grouped_gemm.py f32|bf16 GROUPS N K THREADS ROWS_PER_GROUP...
"""

import argparse
import statistics
import time

import torch
from torch import Tensor

CALLS = 6
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def time_call(inputs: Tensor, weights: Tensor, ends: Tensor) -> float:
    """Returns the time of one call, in microseconds."""
    start = time.perf_counter()
    torch._grouped_mm(inputs, weights, ends)
    return (time.perf_counter() - start) * 1e6


def main() -> None:
    """Prints "rows microseconds" for each number of rows in a group."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=DTYPES)
    for name in ("groups", "n", "k", "threads"):
        parser.add_argument(name, type=int)
    parser.add_argument("rows", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    dtype = DTYPES[args.dtype]
    # Copies of one matrix take as much memory as random ones, and far less time to make.
    weights = torch.rand(args.n, args.k, dtype=dtype).repeat(args.groups, 1, 1).transpose(1, 2)
    for rows in args.rows:
        inputs = torch.rand(args.groups * rows, args.k, dtype=dtype)
        ends = (torch.arange(1, args.groups + 1) * rows).int()
        _warm_up, *times = (time_call(inputs, weights, ends) for _ in range(CALLS))
        print(rows, f"{statistics.median(times):.3f}", flush=True)


if __name__ == "__main__":
    main()
