"""The back end, as PyTorch from 2.14 has it: PyTorch makes its own `ProcessGroup` around it."""

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from _tenon_torch import torch_version
from torch._C import _distributed_c10d as c10d

import tenon

from ._collectives import Opts
from ._operations import Operations
from ._options import connect, settings_of
from ._work import this_thread

# The back ends that PyTorch has asked for and not shut down. Its wrapper for debugging holds only
# the C++ half of one, and the methods would go with the Python half.
_alive: set["Backend"] = set()


class Backend(Operations, c10d.Backend):
    """PyTorch calls it through its dispatcher, where the profiler and tracers see each call."""

    # Before 2.16, asking for one of these that is left out recurses without end.
    supports_splitting = supports_shrinking = True
    supports_reconfigure = supports_window = supports_time_estimate = False
    # With this, `batch_isend_irecv` would return one work, where Gloo has one for each operation.
    supports_coalescing = False

    if torch_version() >= (2, 16):
        # With this work, PyTorch's flight recorder marks the call as completed.
        _done = c10d.FakeWork()

    def __init__(self, group: tenon.Group, settings: dict[str, Any]) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, settings)
        self._is_shrunk = False
        self._unrecorded: dist.ProcessGroup | None = None
        self._recorder: Any = None

    def adopt(self, request: Any) -> None:  # noqa: ANN401
        _alive.add(self)
        # Later versions attach the flight recorder themselves. Here it would double the time of a
        # small call, so it must be asked for.
        if torch_version() < (2, 15) and int(os.environ.get("TORCH_FR_BUFFER_SIZE") or 0) > 0:
            self._unrecorded = request.process_group

    def _set_group_uid(self, name: str) -> None:
        """PyTorch names a group last, so only now is it complete enough for the recorder."""
        super()._set_group_uid(name)  # type: ignore[misc]
        if (group := self._unrecorded) is not None:
            self._unrecorded, self._recorder = None, c10d.FlightRecorderHook.attach(group)

    def _get_sequence_number_for_group(self) -> int:
        return self._group._calls()

    def monitored_barrier(self, opts: Opts, wait_all_ranks: bool = False) -> None:
        """It names all the ranks that are missing, whatever `wait_all_ranks` says."""
        self.barrier_naming_ranks(opts.timeout)

    def split(self, store: c10d.Store, ranks: Sequence[int], options: Opts) -> Any:  # noqa: ANN401
        """Every rank calls this, but one outside `ranks` has nothing to do."""
        rank = self._group.rank
        if not all(0 <= member < self._group.size for member in ranks):
            raise ValueError(f"the ranks {list(ranks)} must all be below {self._group.size}")
        if rank not in ranks:
            # Before 2.16 `None` crashes PyTorch, so `_patches` discards a placeholder instead.
            return None if torch_version() >= (2, 16) else c10d.Backend(0, 1)
        settings = settings_of(getattr(this_thread, "split_options", None) or options)
        if settings is None or settings == self.settings:
            return self.subgroup(ranks, options._timeout)
        group = connect(store, ranks.index(rank), len(ranks), options._timeout, settings)
        return Backend(group, settings)

    def merge(self, store: c10d.Store, options: Opts, rank: int, size: int) -> "Backend":
        """Makes a group over new connections, whose members may come from other jobs."""
        return Backend(connect(store, rank, size, options._timeout, self.settings), self.settings)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """What PyTorch asks of the ranks outside a new group, if the default one has a device."""

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: object = None
    ) -> "Backend":
        """The excluded ranks may be alive or dead, and this group may have failed."""
        if settings_of(opts_override) not in (None, self.settings):
            raise ValueError(
                "a shrunk group keeps its connections, and so its settings; leave out "
                "`pg_options`, or give them to new_group afterwards"
            )
        excluded = set(ranks_to_exclude)
        ranks = [rank for rank in range(self._group.size) if rank not in excluded]
        shrunk = self.subgroup(ranks, timedelta(seconds=self._group.timeout))
        self._is_shrunk = True
        if Operations.world is self:
            Operations.world = shrunk
        return shrunk

    def new_window(self, tensor: object = None) -> NoReturn:
        raise tenon.UnavailableError(
            "Tenon has no windows through PyTorch; use tenon.connect() and its window()"
        )

    def reconfigure(self, opts: Opts = None) -> NoReturn:
        raise tenon.UnavailableError(
            "this group cannot be reconfigured; make it with "
            'init_process_group("tenon", enable_reconfigure=True)'
        )

    get_reconfigure_handle = reconfigure

    def replace_group(self, group: tenon.Group) -> None:
        """Makes later calls on `group`. Those in flight on the old one fail."""
        was_world = Operations.world is self
        self._fail("reconfigured the process group")
        with contextlib.suppress(tenon.Error):
            Operations.shutdown(self)
        Operations.__init__(self, group, self.settings)
        if was_world:
            Operations.world = self

    def shutdown(self) -> None:
        _alive.discard(self)
        if self._recorder is not None:
            self._recorder.remove()
            self._recorder = None
        try:
            super().shutdown()
        except tenon.Error:
            # A group that has been shrunk is expected to be out of step with the excluded ranks.
            if not self._is_shrunk:
                raise
