"""A group whose members can be replaced, as `init_process_group(enable_reconfigure=True)` asks.

PyTorch's own `ProcessGroup` takes its rank and size from its back end, and one that is written in
Python cannot change those. So this class stands in for it, around the usual back end.
"""

import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import tenon

from ._backend import Backend
from ._collectives import Opts
from ._options import connect
from ._work import DONE


class ReconfigurableGroup(dist.ProcessGroup):
    """It connects to nobody until the first `reconfigure`."""

    supports_reconfigure = True

    def __init__(self, request: Any, settings: dict[str, Any]) -> None:  # noqa: ANN401
        dist.ProcessGroup.__init__(self, request.group_rank, request.group_size)
        self._place: tuple[int, int] = request.group_rank, request.group_size
        self._store, self._uuids = request.store, set[int]()
        self._renew_handle()
        alone = connect(c10d.HashStore(), 0, 1, request.timeout, settings)
        alone._reject("this group has no members yet; call torch.distributed._reconfigure first")
        self.backend = Backend(alone, settings)
        for device in "cpu", "cuda":
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self.backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getRank(self) -> int:
        return self._place[0]

    def getSize(self) -> int:
        return self._place[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Opts) -> dist.Work:
        """Connects to the holders of `opts.handles`. If that fails, the group is as it was."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if handles.count(self._handle) != 1 or len(set(handles)) != len(handles):
            raise tenon.InvalidArgumentError(
                "`handles` must hold each member's handle once, this process's included"
            )
        if opts.uuid in self._uuids:
            raise tenon.InvalidArgumentError(f"`uuid` {opts.uuid} has been used; pass a new one")
        self._uuids.add(opts.uuid)
        store = c10d.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        place = handles.index(self._handle), len(handles)
        timeout: timedelta = self.backend.options._timeout
        group = connect(store, *place, opts.timeout or timeout, self.backend.settings)
        group.timeout = timeout
        self.backend.replace_group(group)
        self._place = place
        self._renew_handle()
        return DONE

    def _renew_handle(self) -> None:
        """It starts with the rank, so that members keep their order when a set is sorted."""
        self._handle = f"tenon:{self._place[0]:08}:{secrets.token_hex(8)}"
