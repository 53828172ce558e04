"""Tells PyTorch that there is a back end named "tenon".

Every `import torch` runs this through an entry point, in programs that never use Tenon too. So it
lies outside the `tenon` package, and loads nothing of it until a group is made.
"""

import atexit
import sys
from contextlib import ExitStack
from typing import Any

# The first version of PyTorch whose `Backend` can be subclassed in Python.
REAL_BACKEND = (2, 14)

# Exit handlers run from the latest back, and a script's own may still need its groups. So where
# PyTorch imports Tenon, Tenon's handler takes the place that it would have had at `import torch`.
_at_exit = ExitStack()
atexit.register(_at_exit.close)


class _Plugins(dict[str, Any]):
    """PyTorch's table of outside back ends, in which Tenon is found but not listed.

    Once the table lists anything, PyTorch before 2.14 leaves a group such as "cpu:gloo" without a
    default back end. Merely installing Tenon must not do that to others, and no public call helps.
    """

    def keys(self) -> Any:  # noqa: ANN401
        return [name for name in self if name != "TENON"]


def torch_version() -> tuple[int, int]:
    """PyTorch's major and minor version, so that a nightly build counts as its release."""
    import torch

    major, minor, *_ = torch.__version__.split(".")
    return int(major), int(minor)


def register() -> None:
    """Registers the back end, if this build of PyTorch is distributed."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend("tenon", _create, extended_api=True, devices=["cpu", "cuda"])
    if torch_version() < REAL_BACKEND and type(dist.Backend._plugins) is dict:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)


def _create(request: object, options: object) -> Any:  # noqa: ANN401
    if "tenon" not in sys.modules:
        from tenon._tenon import _leave

        atexit.unregister(_leave)
        _at_exit.callback(_leave)
    from tenon.torch._create import create

    return create(request, options)
