"""Patches the calls that some versions of PyTorch do not pass on to a back end written in Python.

This runs when a program makes its first Tenon group. For any other back end's groups and works,
each patch calls what it replaced.
"""

# ruff: noqa: ANN401 (the patches pass any arguments on)

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from _tenon_torch import REAL_BACKEND, torch_version
from torch.nn.parallel import DistributedDataParallel

from ._operations import Operations
from ._work import Work, this_thread


def apply() -> None:
    if torch_version() < REAL_BACKEND:
        _allow_monitored_barrier()
        return
    _name_the_back_end_in_ddp_logs()
    names = ["is_success", "exception"]
    if torch_version() < (2, 16):
        names += ["is_completed", "result", "source_rank", "_source_rank"]
        _patch_split_group()
    for name in names:
        _forward(name)


def _allow_monitored_barrier() -> None:
    """PyTorch refuses the function to any back end that is not named "gloo"."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        own = group or dist.group.WORLD
        if not isinstance(own, Operations):
            return original(group, timeout, wait_all_ranks)
        if timeout is None or isinstance(timeout, timedelta):
            return own.barrier_naming_ranks(timedelta(-1) if timeout is None else timeout)
        return own.barrier_naming_ranks(timedelta(seconds=timeout))

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def _name_the_back_end_in_ddp_logs() -> None:
    """DDP's logger calls every back end from outside PyTorch "custom", and has no public hook."""
    original: Callable[..., dict[str, object]] = DistributedDataParallel._get_ddp_logging_data

    @functools.wraps(original)
    def logging_data(self: DistributedDataParallel) -> dict[str, object]:
        data = original(self)
        # PyTorch has no name for a group that it did not register.
        with contextlib.suppress(ValueError):
            if dist.get_backend(self.process_group) == "tenon":
                data["backend_name"] = "tenon"
        return data

    DistributedDataParallel._get_ddp_logging_data = logging_data  # type: ignore[method-assign]


def _patch_split_group() -> None:
    """A rank outside a split gets `None`, which a back end cannot return without a crash. And 2.15
    gives the back end a copy of the options that lacks their Python half."""
    original = dist.ProcessGroup.split_group

    @functools.wraps(original)
    def split_group(
        self: dist.ProcessGroup,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        *args: Any,
        **keywords: Any,
    ) -> dist.ProcessGroup | None:
        this_thread.split_options = opts
        try:
            group = original(self, ranks, timeout, opts, *args, **keywords)
        finally:
            this_thread.split_options = None
        return group if self.rank() in ranks else None

    dist.ProcessGroup.split_group = split_group  # type: ignore[method-assign, assignment]


def _forward(name: str) -> None:
    """PyTorch hands the caller a wrapper of Tenon's work, which would answer `name` by itself:
    that a finished work is pending, say, or that a failed one has succeeded."""
    original = getattr(dist.Work, name)

    @functools.wraps(original)
    def method(self: dist.Work) -> object:
        work = _unwrap(self)
        return original(self) if work is None else getattr(work, name)()

    setattr(dist.Work, name, method)


def _unwrap(wrapper: dist.Work) -> Work | None:
    """Every version passes `get_future` on, so Tenon's work can report itself from there."""
    if type(wrapper) is not dist.Work:
        return None
    found: list[Work] = []
    this_thread.found = found
    try:
        # Some works of other back ends have no future.
        with contextlib.suppress(RuntimeError):
            wrapper.get_future()
    finally:
        this_thread.found = None
    return found[0] if found else None
