"""Times PyTorch's grouped GEMM on the CPU or on the first GPU, or zentorch's.

Usage: python grouped_gemm.py [--cuda | --zentorch] f32|bf16 GROUPS N K THREADS ROWS_PER_GROUP...

GROUPS is one number, or a list such as 20,20,4 with one for each number of rows. The GPU bundle
carries this file alone, so what it shares with other drivers is defined here.
"""

import argparse
import importlib
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

# As in `tenon bench grouped-gemm`, which also makes one call before these on the CPU.
CALLS = 5
GPU_WARM_UP, GPU_CALLS = 5, 21
# No more calls are timed on the CPU once they have taken this many seconds together.
PATIENCE = 1.5
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}

# Takes the number of the call, from 0.
Call = Callable[[int], object]


def give_up(reason: str) -> NoReturn:
    """Tells `cargo xtask compare` that no time of this contender counts, and why."""
    print(f"unusable: {reason}", flush=True)
    raise SystemExit


def check(result: Tensor, due: Tensor) -> None:
    if not (result.float() - due).norm() <= 0.02 * due.norm():
        give_up("its result is wrong")


def load_zentorch(dtype: torch.dtype) -> None:
    """Registers zentorch's operators, if they work in `dtype` here."""
    zentorch = importlib.import_module("zentorch")
    # The operators do not check this themselves: they give wrong results, and corrupt the heap.
    if dtype == torch.bfloat16 and not zentorch._C.is_bf16_supported():
        give_up("it needs AVX-512 BF16")


def time_on_cpu(call: Call) -> float:
    """Returns the median microseconds of the calls after the first."""
    call(0)
    times: list[float] = []
    while len(times) < CALLS and sum(times) < PATIENCE:
        start = time.perf_counter()
        call(1 + len(times))
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def time_on_gpu(call: Call) -> float:
    """Returns the median microseconds of warm calls that are queued back to back."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(GPU_WARM_UP + GPU_CALLS)]
    for number, event in enumerate(events):
        call(number)
        event.record()
    torch.cuda.synchronize()
    pairs = itertools.pairwise(events[GPU_WARM_UP - 1 :])
    return float(statistics.median(a.elapsed_time(b) for a, b in pairs)) * 1e3


def time_pytorch(x: Tensor, weights: Tensor) -> tuple[float, Tensor]:
    """Returns the microseconds of a call, and the last row of its result."""
    groups, rows, k = x.shape
    ends = (torch.arange(1, groups + 1, device=x.device) * rows).int()
    flat, matrices = x.view(-1, k), weights.transpose(1, 2)
    y = x.new_empty(groups, rows, weights.shape[1])

    def grouped(_: int) -> None:
        nonlocal y
        y = torch._grouped_mm(flat, matrices, ends)

    def one_by_one(_: int) -> None:
        for group in range(groups):
            torch.mm(x[group], matrices[group], out=y[group])

    # `_grouped_mm` refuses rows that are not multiples of 16 bytes.
    call = one_by_one if k * x.element_size() % 16 else grouped
    microseconds = time_on_gpu(call) if x.is_cuda else time_on_cpu(call)
    return microseconds, y.flatten(end_dim=-2)[-1]


def time_zentorch(x: Tensor, weights: Tensor) -> tuple[float, Tensor]:
    """Returns the microseconds of a call, and the last row of its result."""
    y = x.new_empty(*x.shape[:2], weights.shape[1])
    operands, no_biases = (y.unbind(), x.unbind(), weights.unbind()), [None] * len(x)
    operator = torch.ops.zentorch.zentorch_group_matmul.out
    microseconds = time_on_cpu(
        lambda _: operator(*operands, [], None, None, None, "none", no_biases, [], [], [], [])
    )
    return microseconds, y[-1, -1]


def main() -> None:
    """Prints "rows microseconds" for each number of rows in a group."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--zentorch", action="store_true")
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("groups", type=lambda text: list(map(int, text.split(","))))
    for name in ("n", "k", "threads"):
        parser.add_argument(name, type=int)
    parser.add_argument("rows", type=int, nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    device, dtype = "cuda" if args.cuda else "cpu", DTYPES[args.dtype]
    if args.zentorch:
        load_zentorch(dtype)
    measure = time_zentorch if args.zentorch else time_pytorch

    def random(*shape: int) -> Tensor:
        return torch.empty(*shape, args.k, dtype=dtype, device=device).uniform_(-1, 1)

    # Copies of one matrix take as much memory as random ones, and far less time to make.
    matrix = random(args.n)
    weights = matrix.repeat(max(args.groups), 1, 1)
    for rows, groups in zip(args.rows, itertools.cycle(args.groups)):
        x = random(groups, rows)
        microseconds, last_row = measure(x, weights[:groups])
        check(last_row, matrix.float() @ x[-1, -1].float())
        print(rows, f"{microseconds:.3f}", flush=True)


if __name__ == "__main__":
    main()
