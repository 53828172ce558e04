"""Makes what `init_process_group` or `new_group` asks for."""

from typing import Any

from _tenon_torch import REAL_BACKEND, torch_version

from . import _patches
from ._operations import Operations
from ._options import connect, mixed_backends, settings_of

_class: type[Operations]
if torch_version() >= REAL_BACKEND:
    from ._backend import Backend as _class
else:
    from ._process_group import ProcessGroup as _class

_patches.apply()


def create(request: Any, options: object) -> object:  # noqa: ANN401
    """Runs on the members of the new group alone, so it cannot wait for any other rank."""
    _class.check_request()
    settings, world = settings_of(options), Operations.world
    # PyTorch lists no ranks for the default group.
    ranks = request.global_ranks_in_group
    made: Operations
    outer = None
    # PyTorch cannot reconfigure a group that has several back ends.
    if getattr(request, "enable_reconfigure", False) and not mixed_backends():
        from ._reconfigure import ReconfigurableGroup

        outer = ReconfigurableGroup(request, settings or {})
        made = outer.backend
    elif ranks and world is not None and settings in (None, world.settings):
        made = world.subgroup(ranks, request.timeout)
    else:
        place = request.store, request.group_rank, request.group_size, request.timeout
        made = _class(connect(*place, settings or {}), settings or {})
    made.adopt(request)
    if not ranks:
        Operations.world = made
    return made if outer is None else outer
