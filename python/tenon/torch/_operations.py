"""PyTorch's process group over a Tenon group. PyTorch dictates the names of the methods."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

import tenon

from ._staging import Staging, counts
from ._work import DONE, Backlog, Receive, Work

# One of PyTorch's classes of options, which have no common base.
Opts: TypeAlias = Any
Tensors: TypeAlias = Sequence[Tensor]

# By the hash of PyTorch's operation, which is its number, and the quickest thing to ask it for.
_OPS = {
    hash(dist.ReduceOp(op)): name
    for op, name in [
        (dist.ReduceOp.SUM, "sum"),
        (dist.ReduceOp.AVG, "average"),
        (dist.ReduceOp.PRODUCT, "product"),
        (dist.ReduceOp.MIN, "min"),
        (dist.ReduceOp.MAX, "max"),
        (dist.ReduceOp.BAND, "bit-and"),
        (dist.ReduceOp.BOR, "bit-or"),
        (dist.ReduceOp.BXOR, "bit-xor"),
    ]
}


def _op(opts: Opts) -> str:
    """Tenon refuses a name that it does not know, and tells the peers."""
    return _OPS.get(hash(opts.reduceOp)) or str(opts.reduceOp.op.name)


def _only(items: Sequence[Any]) -> Any:  # noqa: ANN401
    if len(items) != 1:
        raise ValueError(f"expected one tensor or list for each rank, but got {len(items)}")
    return items[0]


class _Call(Staging):
    """One of PyTorch's calls, which is any number of Tenon's."""

    def __init__(self, group: tenon.Group, is_async: bool) -> None:
        super().__init__()
        self.group, self.is_async = group, is_async
        self.requests: list[tenon.Request] = []
        self.after: Sequence[Work] = ()

    def run(self, method: Callable[..., Any], *args: object, **keywords: object) -> None:
        if self.is_async:
            self.requests.append(method(*args, async_op=True, **keywords))
        else:
            method(*args, **keywords)

    def per_rank(self, blocks: Tensors) -> Tensors:
        if len(blocks) != self.group.size:
            raise ValueError(f"a list has {len(blocks)} tensors, for {self.group.size} ranks")
        return blocks

    def split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Counts of elements for counts of rows. No counts mean even parts."""
        size, length = self.group.size, tensor.shape[0] if tensor.dim() else 1
        rows = rows or [length // size] * size
        if sum(rows) != length or min(rows) < 0:
            raise ValueError(f"{length} rows cannot be split into {list(rows)}")
        return [count * math.prod(tensor.shape[1:]) for count in rows]


def _collective(options: type, arity: int) -> Callable[[Callable[..., Tensors]], Any]:
    """Makes a method of a function that starts a `_Call` and returns the tensors of its result.

    The method takes `arity` arguments and then, optionally, an instance of `options`.
    """

    def decorate(start: Callable[..., Tensors]) -> Callable[..., object]:
        name = start.__name__

        @functools.wraps(start)
        def method(self: "ProcessGroup", *args: object, **keywords: object) -> object:
            given = (*args, keywords["opts"]) if "opts" in keywords else args
            if len(given) != arity + 1 or not isinstance(opts := given[-1], options):
                # A short form, such as `broadcast(tensor, root=0)`. PyTorch spells it out, and
                # calls this method again.
                return getattr(dist.ProcessGroup, name)(self, *args, **keywords)
            call = _Call(self._group, getattr(opts, "asyncOp", True))
            try:
                result = start(self, call, *given)
                if not call.is_async:
                    call.finish()
                    return DONE
            except tenon.Error:
                raise
            except Exception as error:
                self._group._reject(name, str(error))
                raise
            return self._backlog.add(Work(call.requests, call, result, self._backlog, call.after))

        return method

    return decorate


class ProcessGroup(dist.ProcessGroup):
    """A group that PyTorch calls from Python, and from C++ for DDP and functional collectives."""

    def __init__(self, group: tenon.Group, settings: dict[str, Any]) -> None:
        # The form with a store, which alone the stubs know, cannot make a subclass.
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._group, self._settings = group, settings
        self._backlog = Backlog()
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        self._name = self._description = ""

    def _subgroup(self, ranks: Sequence[int], timeout: timedelta) -> "ProcessGroup":
        # PyTorch's own names come again after a destroy, and can differ between the members.
        self._subgroups[tuple(ranks)] += 1
        group = self._group.named_subgroup(ranks, f"torch {self._subgroups[tuple(ranks)]}")
        group.timeout = timeout.total_seconds()
        return ProcessGroup(group, self._settings)

    # PyTorch registers no back end with a group written in Python, but its checkpoints ask for one.

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:  # noqa: ANN401
        return self if device.type == "cpu" else super()._get_backend(device)

    def getBackendName(self) -> str:
        return "tenon"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._group.close()
        self._backlog.clear()

    def abort(self) -> None:
        self._group.abort("its process group was aborted")
        self.shutdown()

    @_collective(c10d.AllreduceOptions, 1)
    def allreduce(self, call: _Call, tensors: Tensors, opts: Opts) -> Tensors:
        call.run(self._group.all_reduce, call.in_place(_only(tensors)), _op(opts))
        return tensors

    @_collective(c10d.AllreduceCoalescedOptions, 1)
    def allreduce_coalesced(self, call: _Call, tensors: Tensors, opts: Opts) -> Tensors:
        for tensor in tensors:
            call.run(self._group.all_reduce, call.in_place(tensor), _op(opts))
        return tensors

    @_collective(c10d.ReduceOptions, 1)
    def reduce(self, call: _Call, tensors: Tensors, opts: Opts) -> Tensors:
        stage = call.in_place if opts.rootRank == self._group.rank else call.input
        call.run(self._group.reduce, stage(_only(tensors)), _op(opts), opts.rootRank)
        return tensors

    @_collective(c10d.BroadcastOptions, 1)
    def broadcast(self, call: _Call, tensors: Tensors, opts: Opts) -> Tensors:
        stage = call.input if opts.rootRank == self._group.rank else call.output
        call.run(self._group.broadcast, stage(_only(tensors)), opts.rootRank)
        return tensors

    @_collective(c10d.AllgatherOptions, 2)
    def allgather(
        self, call: _Call, outputs: Sequence[Tensors], inputs: Tensors, _: Opts
    ) -> Tensors:
        return self._all_gather(call, _only(outputs), _only(inputs))

    @_collective(c10d.AllgatherOptions, 2)
    def allgather_coalesced(
        self, call: _Call, outputs: Sequence[Tensors], inputs: Tensors, _: Opts
    ) -> Tensors:
        # There is a list for each rank, with a tensor for each input.
        for blocks, tensor in zip(zip(*outputs, strict=True), inputs, strict=True):
            self._all_gather(call, blocks, tensor)
        return [block for blocks in outputs for block in blocks]

    def _all_gather(self, call: _Call, blocks: Tensors, tensor: Tensor) -> Tensors:
        output = call.outputs(call.per_rank(blocks))
        call.run(self._group.all_gather, call.input(tensor), output, counts=counts(blocks))
        return blocks

    @_collective(c10d.AllgatherOptions, 2)
    def all_gather_single(self, call: _Call, output: Tensor, tensor: Tensor, _: Opts) -> Tensors:
        call.run(self._group.all_gather, call.input(tensor), call.output(output))
        return [output]

    @_collective(c10d.AllgatherOptions, 2)
    def all_gather_single_coalesced(
        self, call: _Call, outputs: Tensors, inputs: Tensors, _: Opts
    ) -> Tensors:
        for output, tensor in zip(outputs, inputs, strict=True):
            call.run(self._group.all_gather, call.input(tensor), call.output(output))
        return outputs

    @_collective(c10d.GatherOptions, 2)
    def gather(
        self, call: _Call, outputs: Sequence[Tensors], inputs: Tensors, opts: Opts
    ) -> Tensors:
        blocks = call.per_rank(_only(outputs)) if opts.rootRank == self._group.rank else []
        output = call.outputs(_even(blocks)) if blocks else None
        call.run(self._group.gather, call.input(_only(inputs)), output, opts.rootRank)
        return blocks

    @_collective(c10d.ScatterOptions, 2)
    def scatter(
        self, call: _Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Opts
    ) -> Tensors:
        blocks = call.per_rank(_only(inputs)) if opts.rootRank == self._group.rank else []
        whole = call.inputs(_even(blocks)) if blocks else None
        call.run(self._group.scatter, whole, call.output(_only(outputs)), opts.rootRank)
        return outputs

    @_collective(c10d.ReduceScatterOptions, 2)
    def reduce_scatter(
        self, call: _Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Opts
    ) -> Tensors:
        blocks = call.per_rank(_only(inputs))
        buffers = call.inputs(blocks), call.output(_only(outputs))
        call.run(self._group.reduce_scatter, *buffers, _op(opts), counts=counts(blocks))
        return outputs

    @_collective(c10d.ReduceScatterOptions, 2)
    def reduce_scatter_single(
        self, call: _Call, output: Tensor, tensor: Tensor, opts: Opts
    ) -> Tensors:
        call.run(self._group.reduce_scatter, call.input(tensor), call.output(output), _op(opts))
        return [output]

    @_collective(c10d.ReduceScatterOptions, 2)
    def reduce_scatter_single_coalesced(
        self, call: _Call, outputs: Tensors, inputs: Tensors, opts: Opts
    ) -> Tensors:
        for output, tensor in zip(outputs, inputs, strict=True):
            call.run(self._group.reduce_scatter, call.input(tensor), call.output(output), _op(opts))
        return outputs

    @_collective(c10d.AllToAllOptions, 2)
    def alltoall(self, call: _Call, outputs: Tensors, inputs: Tensors, _: Opts) -> Tensors:
        # Blocks that are even here may be uneven elsewhere, so the counts are always given.
        call.run(
            self._group.all_to_all,
            call.inputs(call.per_rank(inputs)),
            call.outputs(call.per_rank(outputs)),
            counts=[block.numel() for block in outputs],
            input_counts=[block.numel() for block in inputs],
        )
        return outputs

    @_collective(c10d.AllToAllOptions, 4)
    def all_to_all_single(
        self,
        call: _Call,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        _: Opts,
    ) -> Tensors:
        got, sent = call.split(output, output_rows), call.split(tensor, input_rows)
        uneven = {"counts": got, "input_counts": sent} if output_rows or input_rows else {}
        call.run(self._group.all_to_all, call.input(tensor), call.output(output), **uneven)
        return [output]

    @_collective(c10d.BarrierOptions, 0)
    def barrier(self, call: _Call, opts: Opts) -> Tensors:
        if call.is_async:
            with self._within(opts.timeout):
                call.run(self._group.barrier)
            call.after = list(self._backlog)
        else:
            self.monitored_barrier(opts.timeout)
        return []

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Tenon's barrier names all the ranks that are missing, whatever `wait_all_ranks` says."""
        with self._within(timeout):
            self._group.barrier()
        # As on Gloo, earlier collectives are complete after a barrier, copies and all.
        for work in list(self._backlog):
            work.wait()

    @contextlib.contextmanager
    def _within(self, timeout: timedelta | None) -> Iterator[None]:
        usual = self._group.timeout
        if timeout is not None and timeout > timedelta(0):
            self.set_timeout(timeout)
        try:
            yield
        finally:
            self._group.timeout = usual

    # A batch of sends and receives arrives one at a time, so none of them may block.

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        return self._transfer("send", Staging.input, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> dist.Work:
        # A message may be shorter than the tensor, whose other elements then keep their values.
        return self._transfer("recv", Staging.in_place, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _transfer(
        self,
        name: str,
        stage: Callable[[Staging, Tensor], Tensor],
        tensors: Tensors,
        peer: int | None,
        tag: int,
    ) -> dist.Work:
        staging = Staging()
        try:
            buffer = stage(staging, _only(tensors))
        except Exception as error:
            self._group._reject(name, str(error))
            raise
        request = getattr(self._group, name)(buffer, peer, tag, async_op=True)
        return (Receive if name == "recv" else Work)([request], staging, tensors)

    # The names that C++ and earlier versions of PyTorch use.
    recvAnysource = recv_anysource
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _even(blocks: Tensors) -> Tensors:
    """The other ranks of a rooted call do not see the list, so they cannot know uneven counts."""
    if lengths := counts(blocks):
        raise ValueError(f"the tensors of the list must have one length, not {lengths}")
    return blocks
