"""What the checks of the three ranks share."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from _tenon_torch import REAL_BACKEND, torch_version

RANK, SIZE = int(os.environ["RANK"]), 3
RANKS = range(SIZE)
HAS_BACKEND = torch_version() >= REAL_BACKEND


@contextlib.contextmanager
def fresh_group(seconds=20, **keywords):
    """A group that may fail, and that no rank leaves before the others are done with it."""
    group = dist.new_group(timeout=timedelta(seconds=seconds), **keywords)
    try:
        yield group
    finally:
        dist.barrier()
        dist.destroy_process_group(group)


def start_again(backend, **keywords):
    """Replaces the default group."""
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(backend, timeout=timedelta(seconds=30), **keywords)


def values(rank, dtype=torch.float32, rows=6):
    """Small integers, whose sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    numbers = torch.randint(0 if dtype == torch.bool else 1, 5, (2, rows, 4), generator=generator)
    return (numbers[0] + 1j * numbers[1] if dtype.is_complex else numbers[0]).to(dtype)


def assert_same(got, expected, case=None):
    """Compares lists of tensors by type, shape and bytes."""

    def spell(tensor):
        plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return tensor.dtype, tensor.shape, plain.flatten().view(torch.uint8).tolist()

    assert list(map(spell, got)) == list(map(spell, expected)), (case, got, expected)
