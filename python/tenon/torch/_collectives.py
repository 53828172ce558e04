"""Each of PyTorch's collectives, in terms of Tenon's. PyTorch dictates the methods' names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

import tenon

from . import _sparse
from ._call import OPS, Call
from ._cuda import Streams
from ._staging import counts
from ._work import DONE, NO_TIMEOUT, Backlog

# One of PyTorch's classes of options, which have no common base.
Opts: TypeAlias = Any
Tensors: TypeAlias = Sequence[Tensor]
Start: TypeAlias = Callable[..., Tensors]


def only(items: Sequence[Any]) -> Any:  # noqa: ANN401
    if len(items) != 1:
        raise ValueError(f"a call takes one tensor or list, not {len(items)}; make a call for each")
    return items[0]


def _collective(name: str) -> Callable[[Start], Callable[..., dist.Work]]:
    """Makes a method of a function that starts a `Call` and returns the tensors of its result.

    Errors and the profiler know it by `name`.
    """

    def decorate(start: Start) -> Callable[..., dist.Work]:
        @functools.wraps(start)
        def method(self: "Collectives", *args: object) -> dist.Work:
            return self._launch(name, start, args)

        return method

    return decorate


class Collectives:
    """The methods take PyTorch's arguments, of which the last is always its options."""

    _group: tenon.Group
    _backlog: Backlog
    _streams: Streams
    _launch: Callable[[str, Start, Sequence[Any]], dist.Work]
    # What a blocking call returns. A new `Work` takes microseconds, and after `None` the flight
    # recorder shows the call as hung.
    _done: dist.Work = DONE

    def allreduce(self, tensors: Tensors, opts: Opts) -> dist.Work:
        """A small, plain, blocking call costs less than making a `Call`, so it goes around that."""
        if (
            not (opts.asyncOp or profiler._is_profiler_enabled)
            and opts.timeout <= NO_TIMEOUT
            and len(tensors) == 1
            and self._group._try_all_reduce(tensors[0], OPS.get(hash(opts.reduceOp)))
        ):
            return self._done
        return self._all_reduce(tensors, opts)

    @_collective("all_reduce")
    def _all_reduce(self, call: Call, tensors: Tensors, opts: Opts) -> Tensors:
        op, tensor = call.reduction(opts.reduceOp), only(tensors)
        if tensor.is_sparse:
            _sparse.all_reduce(call, tensor, op)
        else:
            call.run(self._group.all_reduce, call.in_place(tensor), op)
        return tensors

    allreduce_sparse = _all_reduce

    @_collective("all_reduce")
    def allreduce_coalesced(self, call: Call, tensors: Tensors, opts: Opts) -> Tensors:
        op = call.reduction(opts.reduceOp)
        for tensor in tensors:
            call.run(self._group.all_reduce, call.in_place(tensor), op)
        return tensors

    @_collective("reduce")
    def reduce(self, call: Call, tensors: Tensors, opts: Opts) -> Tensors:
        op = call.reduction(opts.reduceOp)
        stage = call.in_place if opts.rootRank == self._group.rank else call.input
        call.run(self._group.reduce, stage(only(tensors)), op, opts.rootRank)
        return tensors

    @_collective("broadcast")
    def broadcast(self, call: Call, tensors: Tensors, opts: Opts) -> Tensors:
        stage = call.input if opts.rootRank == self._group.rank else call.output
        call.run(self._group.broadcast, stage(only(tensors)), opts.rootRank)
        return tensors

    @_collective("all_gather")
    def allgather(
        self, call: Call, outputs: Sequence[Tensors], inputs: Tensors, _: Opts
    ) -> Tensors:
        return self._all_gather(call, only(outputs), only(inputs))

    @_collective("all_gather")
    def allgather_coalesced(
        self, call: Call, outputs: Sequence[Tensors], inputs: Tensors, _: Opts
    ) -> Tensors:
        # There is a list for each rank, with a tensor for each input.
        for blocks, tensor in zip(zip(*outputs, strict=True), inputs, strict=True):
            self._all_gather(call, blocks, tensor)
        return [block for blocks in outputs for block in blocks]

    def _all_gather(self, call: Call, blocks: Tensors, tensor: Tensor) -> Tensors:
        output = call.outputs(call.per_rank(blocks))
        call.run(self._group.all_gather, call.input(tensor), output, counts=counts(blocks))
        return blocks

    @_collective("all_gather")
    def all_gather_single(self, call: Call, output: Tensor, tensor: Tensor, _: Opts) -> Tensors:
        call.run(self._group.all_gather, call.input(tensor), call.output(output))
        return [output]

    @_collective("all_gather")
    def all_gather_single_coalesced(
        self, call: Call, outputs: Tensors, inputs: Tensors, _: Opts
    ) -> Tensors:
        for output, tensor in zip(outputs, inputs, strict=True):
            call.run(self._group.all_gather, call.input(tensor), call.output(output))
        return outputs

    @_collective("gather")
    def gather(
        self, call: Call, outputs: Sequence[Tensors], inputs: Tensors, opts: Opts
    ) -> Tensors:
        blocks = call.per_rank(only(outputs)) if opts.rootRank == self._group.rank else []
        output = call.outputs(_even(blocks)) if blocks else None
        call.run(self._group.gather, call.input(only(inputs)), output, opts.rootRank)
        return blocks

    @_collective("gather")
    def gather_single(self, call: Call, output: Tensor, tensor: Tensor, opts: Opts) -> Tensors:
        whole = call.output(output) if opts.rootRank == self._group.rank else None
        call.run(self._group.gather, call.input(tensor), whole, opts.rootRank)
        return [output]

    @_collective("scatter")
    def scatter(
        self, call: Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Opts
    ) -> Tensors:
        blocks = call.per_rank(only(inputs)) if opts.rootRank == self._group.rank else []
        whole = call.inputs(_even(blocks)) if blocks else None
        call.run(self._group.scatter, whole, call.output(only(outputs)), opts.rootRank)
        return outputs

    @_collective("reduce_scatter")
    def reduce_scatter(
        self, call: Call, outputs: Tensors, inputs: Sequence[Tensors], opts: Opts
    ) -> Tensors:
        op, blocks = call.reduction(opts.reduceOp), call.per_rank(only(inputs))
        buffers = call.inputs(blocks), call.output(only(outputs))
        call.run(self._group.reduce_scatter, *buffers, op, counts=counts(blocks))
        return outputs

    @_collective("reduce_scatter")
    def reduce_scatter_single(
        self, call: Call, output: Tensor, tensor: Tensor, opts: Opts
    ) -> Tensors:
        op = call.reduction(opts.reduceOp)
        call.run(self._group.reduce_scatter, call.input(tensor), call.output(output), op)
        return [output]

    @_collective("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, call: Call, outputs: Tensors, inputs: Tensors, opts: Opts
    ) -> Tensors:
        op = call.reduction(opts.reduceOp)
        for output, tensor in zip(outputs, inputs, strict=True):
            call.run(self._group.reduce_scatter, call.input(tensor), call.output(output), op)
        return outputs

    @_collective("all_to_all")
    def alltoall(self, call: Call, outputs: Tensors, inputs: Tensors, _: Opts) -> Tensors:
        # Blocks that are even here may be uneven elsewhere, so the counts are always given.
        call.run(
            self._group.all_to_all,
            call.inputs(call.per_rank(inputs)),
            call.outputs(call.per_rank(outputs)),
            counts=[block.numel() for block in outputs],
            input_counts=[block.numel() for block in inputs],
        )
        return outputs

    @_collective("all_to_all")
    def all_to_all_single(
        self,
        call: Call,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        _: Opts,
    ) -> Tensors:
        # A rank that gives no sizes cannot know whether the others do, so it has counts too.
        call.run(
            self._group.all_to_all,
            call.input(tensor),
            call.output(output),
            counts=call.split(output, output_rows),
            input_counts=call.split(tensor, input_rows),
        )
        return [output]

    @_collective("barrier")
    def barrier(self, call: Call, opts: Opts) -> Tensors:
        # As on NCCL, the host first waits for the GPU.
        self._streams.drain(opts.device_ids)
        # As on Gloo, earlier collectives are complete after a barrier, copies and all.
        earlier = self._backlog.works()
        call.is_async |= bool(earlier)
        call.run(self._group.barrier)
        call.started += earlier
        return []


def _even(blocks: Tensors) -> Tensors:
    """The other ranks of a rooted call do not see the list, so they cannot know uneven counts."""
    if lengths := counts(blocks):
        raise ValueError(f"the list's tensors must have one length, not {lengths}; pad them")
    return blocks
