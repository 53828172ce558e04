"""The back end, as PyTorch before 2.14 has it: a `ProcessGroup` that stands in for PyTorch's own.

Its calls go around PyTorch's dispatcher. So this class does what the dispatcher would have done for
meta and fake tensors, and raises where only the dispatcher could give the right result.
"""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _python_dispatch

import tenon

from ._operations import Operations
from ._options import mixed_backends
from ._work import DONE


def _too_old(what: str, remedy: str) -> NoReturn:
    raise tenon.UnavailableError(
        f"with Tenon, {what} needs PyTorch 2.14 or later, and this is {torch.__version__}; "
        f"upgrade it, or {remedy}"
    )


def _is_only_traced(args: Sequence[object]) -> bool:
    """Whether a call has no data to move. It raises if a tracer would silently miss the call."""
    functional = "use torch.distributed._functional_collectives"
    if torch._C._is_tracing():
        _too_old("tracing a collective", functional)
    if _python_dispatch.is_in_torch_dispatch_mode():
        from torch.distributed.tensor.debug import CommDebugMode
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        modes = _python_dispatch._get_current_dispatch_mode_stack()
        if get_proxy_mode() is not None:
            _too_old("tracing a collective, as make_fx does,", functional)
        if any(isinstance(mode, CommDebugMode) for mode in modes):
            _too_old("counting a collective in CommDebugMode", functional)
        if any(isinstance(mode, FakeTensorMode) for mode in modes):
            return True
    # Only one tensor is checked. Tenon refuses a meta tensor among real ones.
    for first in args:
        while isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, torch.Tensor):
            return first.is_meta or type(first) is FakeTensor
    return False


def _method(name: str, options: type | None, arity: int, has_short_forms: bool = False) -> Any:  # noqa: ANN401
    """A method that takes `arity` arguments and then, optionally, an instance of `options`."""
    operation: Callable[..., object] = getattr(Operations, name)

    def method(self: "ProcessGroup", *args: object, **keywords: object) -> object:
        given = (*args, keywords["opts"]) if "opts" in keywords else args
        if options is None:
            return DONE if _is_only_traced(args) else operation(self, *args, **keywords)
        if len(given) == arity + 1 and isinstance(given[-1], options):
            return DONE if _is_only_traced(args) else operation(self, *given)
        if not has_short_forms:
            if len(args) == arity and not keywords:
                return method(self, *args, options())
            _too_old(f"this form of the method `{name}`", "call it through torch.distributed")
        # Such as `broadcast(tensor, root=0)`. PyTorch spells it out, and calls this method again.
        return getattr(dist.ProcessGroup, _BOUND_AS.get(name, name))(self, *args, **keywords)

    return method


# The names under which every version before 2.14 binds these.
_BOUND_AS = {
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


class ProcessGroup(Operations, dist.ProcessGroup):
    """PyTorch calls it from Python, and from C++ for DDP and functional collectives."""

    def __init__(self, group: tenon.Group, settings: dict[str, Any]) -> None:
        # The form that takes a store cannot make a subclass.
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, settings)
        self._name = self._description = ""

    @staticmethod
    def check_request() -> None:
        if c10d.get_debug_level() == c10d.DebugLevel.DETAIL:
            warnings.warn(
                "with Tenon, TORCH_DISTRIBUTED_DEBUG=DETAIL compares the ranks' shapes only from "
                "PyTorch 2.14; their calls, types and lengths are always compared",
                stacklevel=1,
            )
        # PyTorch would silently drop the other back ends.
        if backends := mixed_backends():
            remedy = (
                'make two groups, as in init_process_group("nccl") and new_group(backend="tenon")'
            )
            _too_old(f'one group for "{backends}"', remedy)

    allreduce = _method("allreduce", c10d.AllreduceOptions, 1, True)
    allreduce_coalesced = _method("allreduce_coalesced", c10d.AllreduceCoalescedOptions, 1, True)
    reduce = _method("reduce", c10d.ReduceOptions, 1)
    broadcast = _method("broadcast", c10d.BroadcastOptions, 1, True)
    allgather = _method("allgather", c10d.AllgatherOptions, 2, True)
    allgather_coalesced = _method("allgather_coalesced", c10d.AllgatherOptions, 2)
    all_gather_single = _method("all_gather_single", c10d.AllgatherOptions, 2)
    all_gather_single_coalesced = _method(
        "all_gather_single_coalesced", c10d.AllgatherOptions, 2, True
    )
    gather = _method("gather", c10d.GatherOptions, 2)
    scatter = _method("scatter", c10d.ScatterOptions, 2)
    reduce_scatter = _method("reduce_scatter", c10d.ReduceScatterOptions, 2, True)
    reduce_scatter_single = _method("reduce_scatter_single", c10d.ReduceScatterOptions, 2)
    reduce_scatter_single_coalesced = _method(
        "reduce_scatter_single_coalesced", c10d.ReduceScatterOptions, 2, True
    )
    alltoall = _method("alltoall", c10d.AllToAllOptions, 2)
    all_to_all_single = _method("all_to_all_single", c10d.AllToAllOptions, 4, True)
    barrier = _method("barrier", c10d.BarrierOptions, 0, True)
    send = _method("send", None, 3)
    recv = _method("recv", None, 3)
    recv_anysource = _method("recv_anysource", None, 2)

    # The names that these methods have before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(
        self, timeout: timedelta = timedelta(-1), wait_all_ranks: bool = False
    ) -> None:
        """It names all the ranks that are missing, whatever `wait_all_ranks` says."""
        self.barrier_naming_ranks(timeout)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # Only with these does PyTorch come as far as the errors below, which say what to do.
    supports_splitting = True
    supports_shrinking = True

    def split_group(self, *_: object, **__: object) -> NoReturn:
        _too_old("split_group", "use new_group")

    def merge_remote_group(self, *_: object, **__: object) -> NoReturn:
        _too_old("merge_remote_group", "make one group with all the ranks")

    def shrink(self, *_: object) -> NoReturn:
        _too_old("shrink_group", "use new_group with use_local_synchronization=True")

    # Checkpoints and the coalescing manager ask a group for these, and they have no public form.

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:  # noqa: ANN401
        return self if device.type in ("cpu", "cuda") else super()._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_coalescing()
