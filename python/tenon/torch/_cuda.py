"""Collectives on CUDA tensors, in the order that NCCL's back end gives them.

A plain call is queued on the current stream, and needs nothing from this module. One with
`async_op` is queued on a stream of the group's own, after all that the current stream has so far.
Its work's `wait` then has the current stream wait for it, and does not block the host.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor

import tenon
from tenon._tenon import StreamMark

from ._staging import tensors_in
from ._work import NO_TIMEOUT, Future, Work

_LONGEST_NAP = 1e-3


def device_of(args: Sequence[object]) -> torch.device | None:
    """The GPU of a collective's arguments. A sparse tensor goes through the host's memory."""
    first = args[0]
    # Nearly every call starts with a tensor or a list of them, and needs no search.
    if type(first) is list and first:
        first = first[0]
    if not isinstance(first, Tensor):
        first = next(tensors_in(args), None)
    return first.device if first is not None and first.is_cuda and not first.is_sparse else None


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device` is being captured in a graph."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _end_of(stream: torch.cuda.Stream, is_captured: bool) -> "torch.cuda.Event | StreamMark":
    """The end of the work that `stream` has now. HIP cannot end a capture in which two forks have
    waited for each other's events, so there this is Tenon's mark, which adds only a graph's edges.
    """
    if is_captured and torch.version.hip:
        return StreamMark(stream.device.index, stream)
    event: torch.cuda.Event = stream.record_event()
    return event


class Streams:
    """A group's own streams, and the tensors that its calls are using there."""

    def __init__(self, group: tenon.Group) -> None:
        self._group = group
        self._streams: dict[tuple[str, torch.device], torch.cuda.Stream] = {}
        # The calls that may not have run yet, from the oldest on. One that was captured has no
        # event, since it never runs as such.
        self._in_flight: deque[tuple[torch.cuda.Event | None, list[Tensor]]] = deque()
        self._is_closed = False
        self._last_error: tenon.Error | None = None

    def own(self, purpose: str, device: torch.device) -> torch.cuda.Stream:
        """The stream for one purpose. It has a high priority, since peers wait for its work."""
        if (stream := self._streams.get((purpose, device))) is None:
            stream = self._streams[purpose, device] = torch.cuda.Stream(device, priority=-1)
        return stream

    def launch(
        self, device: torch.device, held: list[Tensor], enqueue: Callable[[], Sequence[Tensor]]
    ) -> "StreamWork":
        """Runs `enqueue` with the stream for collectives as the current one.

        PyTorch's allocator does not know that this stream uses the tensors in `held`. So they are
        kept until the caller has waited for the work, or the GPU has run it.
        """
        current, side = torch.cuda.current_stream(device), self.own("collectives", device)
        if not (is_captured := is_capturing(device)):
            self._release_finished()
        _end_of(current, is_captured).wait(side)
        try:
            with torch.cuda.stream(side):
                result = enqueue()
        except BaseException:
            # Copies may have been queued, and a capture must end with all its streams joined.
            _end_of(side, is_captured).wait(current)
            raise
        event = None if is_captured else side.record_event()
        self._in_flight.append((event, held))
        end = _end_of(side, is_captured) if event is None else event
        return StreamWork(self, side, end, event, result, [held])

    def drain(self, device_ids: Sequence[int]) -> None:
        """Blocks until the group's streams and the current one have run all that they have. The GPU
        is the one that the group has used, or else the first of `device_ids`, if any."""
        if (gpu := self._group._gpu()) is None and device_ids:
            gpu = device_ids[0]
        if gpu is None or not torch.cuda.is_initialized():
            return
        device = torch.device("cuda", gpu)
        if is_capturing(device):
            raise ValueError("it waits on the host, so a CUDA graph cannot capture it; move it out")
        for stream in [torch.cuda.current_stream(device), *self._streams.values()]:
            self.block_on(stream.record_event(), float("inf"))
        self._release_finished()

    def block_on(self, event: torch.cuda.Event, seconds: float) -> None:
        """Unlike the event's `synchronize`, this has a limit and lets Ctrl-C through."""
        start = time.monotonic()
        while not event.query():
            waited = time.monotonic() - start
            if waited >= seconds:
                self.check()
                raise tenon.TimeoutError(
                    f"the GPU has not run the call after {seconds:g} s; wait again, or for longer"
                )
            time.sleep(min(waited / 8, _LONGEST_NAP))
        self.check()

    def check(self) -> None:
        """Raises if the group has failed, or had when it was closed."""
        if not self._is_closed:
            self._group.check()
        elif self._last_error is not None:
            raise self._last_error

    def close(self) -> None:
        """Lets the calls in flight end, before their tensors and the group go."""
        if self._in_flight and not self._is_closed:
            for event, _ in self._in_flight:
                if event is not None:
                    event.synchronize()
            self._in_flight.clear()
            try:
                self.check()
            except tenon.Error as error:
                self._last_error = error
        self._is_closed = True

    def _release_finished(self) -> None:
        """Call it only outside a capture, which polling an event would spoil."""
        while True:
            try:
                event, held = call = self._in_flight.popleft()
            except IndexError:
                return
            if held and event is not None and not event.query():
                self._in_flight.appendleft(call)
                return
            held.clear()


class StreamWork(Work):
    """Collectives that have been queued on `stream`, and are over once it reaches `end`.

    `event` is the same point for the host, unless they were captured.
    """

    def __init__(
        self,
        streams: Streams,
        stream: torch.cuda.Stream,
        end: "torch.cuda.Event | StreamMark",
        event: torch.cuda.Event | None,
        result: Sequence[Tensor],
        held: list[list[Tensor]],
    ) -> None:
        super().__init__(iter(()), result)
        self._streams, self._stream, self._end = streams, stream, end
        self._event, self._held = event, held

    @staticmethod
    def joined(works: Sequence["StreamWork"]) -> "StreamWork":
        """One work for several that were queued in this order."""
        result = [tensor for work in works for tensor in work._result]
        held = [tensors for work in works for tensors in work._held]
        last = works[-1]
        return StreamWork(last._streams, last._stream, last._end, last._event, result, held)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Has the current stream wait for the work. As on NCCL, a timeout has the host wait too."""
        self._end.wait(torch.cuda.current_stream(self._stream.device))
        # Whatever gets their memory next on this stream now comes after the work.
        for tensors in self._held:
            tensors.clear()
        if timeout and timeout > NO_TIMEOUT and self._event is not None:
            self._streams.block_on(self._event, timeout.total_seconds())
        else:
            self._streams.check()
        return True

    def test(self) -> bool:
        is_done = self._event is not None and self._event.query()
        self._streams.check()
        return is_done

    def _new_future(self) -> Future:
        """It is complete at once. Waiting for it, or running its callbacks, orders their streams
        after the one that was current when it was completed."""
        future: Future = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._result)
        return future
