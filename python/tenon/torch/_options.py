"""Makes the group that `init_process_group` or `new_group` asks for."""

from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import tenon

from ._backend import ProcessGroup

_GIVEN_BY_PYTORCH = ("rank", "size", "store", "timeout")


class Options(c10d.Backend.Options):
    """Settings for `pg_options`: the keys of `tenon.connect`, such as `transport` and `interface`.

    What is not set here comes from `TENON_*` variables. The rank, size, store and timeout are
    PyTorch's to give.
    """

    # DeviceMesh reads this, and takes `None` for PyTorch's default.
    _timeout = None  # type: ignore[assignment]

    def __init__(self, **settings: str | int | float | bool | None) -> None:
        super().__init__("tenon")
        for key in settings:
            if key.lower() in _GIVEN_BY_PYTORCH:
                raise TypeError(f"`{key}` comes from PyTorch; pass it to init_process_group")
        self._settings = {key: value for key, value in settings.items() if value is not None}

    def __repr__(self) -> str:
        shown = {**self._settings, "secret": "…"}
        return f"Options({', '.join(f'{key}={shown[key]!r}' for key in self._settings)})"


def create(request: Any, options: object) -> ProcessGroup:  # noqa: ANN401
    """Runs on the members of the new group alone, so it cannot wait for any other rank."""
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"`pg_options` must be a tenon.torch.Options, not {type(options)}")
    settings: dict[str, Any] = {} if options is None else options._settings
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup) and (options is None or settings == world._settings):
        return world._subgroup(request.global_ranks_in_group, request.timeout)
    # What the store holds from earlier groups and restarts does no harm, so no prefix is needed.
    group = tenon.connect(
        rank=request.group_rank,
        size=request.group_size,
        store=request.store,
        timeout=request.timeout,
        **settings,
    )
    return ProcessGroup(group, settings)
