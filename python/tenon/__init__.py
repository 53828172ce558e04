"""Tenon moves tensors between processes, over a transport that the user picks with a string.

    with tenon.connect(transport="tcp") as world:  # rank, size and store come from the launcher
        world.all_reduce(gradients, "average")

Buffers are C-contiguous NumPy arrays, PyTorch tensors, or anything else with the buffer protocol,
DLPack or `__cuda_array_interface__`. They are used where they are, on the CPU or a GPU, with no
copy.
"""

import builtins as _builtins
import dataclasses as _dataclasses

from ._tenon import GpuArray, Group, Request, Window, __version__, connect

__all__ = [
    "AbortedError",
    "ConfigError",
    "Error",
    "FencedError",
    "GpuArray",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "NotBuiltInError",
    "ProtocolError",
    "RankFailedError",
    "Received",
    "RendezvousError",
    "Request",
    "TimeoutError",
    "TransportError",
    "UnavailableError",
    "UnknownTransportError",
    "Window",
    "__version__",
    "connect",
    "ep",
    "gemm",
    "moe",
]


@_dataclasses.dataclass(frozen=True)
class Received:
    """What a receive got, or what a probe found."""

    source: int
    """The sender's rank in the group."""
    count: int
    """The number of elements."""


class Error(RuntimeError):
    """What failed, on which rank, with which peer, and what to try."""

    ranks: tuple[int, ...] = ()
    """The ranks at fault, as the world numbers them. Empty when no rank is to blame."""


class ConfigError(Error, ValueError):
    """A key, value or interface in the configuration is wrong."""


class UnknownTransportError(Error, ValueError):
    """No transport has this name."""


class NotBuiltInError(Error):
    """The transport or store exists, but this build left it out."""


class UnavailableError(Error):
    """The transport is built in, but cannot be used on this host or cannot reach a peer."""


class RendezvousError(Error):
    """The ranks could not form a job: they disagree, or the store failed."""


class InvalidArgumentError(Error, ValueError):
    """An argument of a call is wrong."""


class MismatchError(Error):
    """Ranks made different calls."""


class TimeoutError(Error, _builtins.TimeoutError):
    """A wait reached its deadline."""


class RankFailedError(Error, ConnectionError):
    """A rank died, fell silent, or left while it was needed."""


class AbortedError(Error):
    """A rank called `abort`, was interrupted, or raised an exception that it did not catch."""


class FencedError(Error):
    """The other ranks gave this one up and went on without it."""


class TransportError(Error, ConnectionError):
    """A connection, a device or the operating system failed."""


class ProtocolError(Error):
    """A peer sent bytes that break the protocol."""


# These come last, since they raise the errors above.
from . import ep, gemm, moe  # noqa: E402
