"""All that a group does, whichever of PyTorch's classes it sits behind."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

import tenon

from . import _cuda
from ._call import Call
from ._collectives import Collectives, Start, Tensors, only
from ._monitored_barrier import monitored_barrier
from ._options import Options
from ._profiler import Event
from ._staging import tensors_in
from ._work import NO_TIMEOUT, Backlog, Receive, Work

if TYPE_CHECKING:
    from typing_extensions import Self


class Operations(Collectives):
    """A subclass also derives from one of PyTorch's classes, which takes a rank and a size."""

    # The default group, while that is Tenon's. New groups share its connections.
    world: ClassVar["Operations | None"] = None

    def __init__(self, group: tenon.Group, settings: dict[str, Any]) -> None:
        group._serve_pytorch()
        group.multiprocessors = settings.get("multiprocessors")
        self._group, self.settings = group, settings
        self._backlog, self._streams = Backlog(), _cuda.Streams(group)
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        # The calls since coalescing started, if it has.
        self._batch: list[Work] | None = None
        # It starts its thread only when there is an event to end.
        self._event_thread = ThreadPoolExecutor(1, "tenon-profiler")

    @staticmethod
    def check_request() -> None:
        """Raises if PyTorch is making a group that this class cannot be a part of."""

    def adopt(self, request: Any) -> None:  # noqa: ANN401
        """Notes that PyTorch will hold this as the group of `request`."""

    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> "Self":
        """Only the members call this, and it sends nothing."""
        # PyTorch's own names come again after a destroy, and can differ between the members.
        self._subgroups[tuple(ranks)] += 1
        group = self._group.named_subgroup(ranks, f"torch {self._subgroups[tuple(ranks)]}")
        group.timeout = timeout
        return type(self)(group, self.settings)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """What PyTorch calls if it is given a `device_id`. The first call on a GPU sets that up."""

    def getBackendName(self) -> str:
        return "tenon"

    @property
    def options(self) -> Options:
        options = Options(**self.settings)
        options._timeout = timedelta(seconds=self._group.timeout)
        return options

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout = timeout

    def shutdown(self) -> None:
        if Operations.world is self:
            Operations.world = None
        try:
            # Closing lets started steps run on, but the peers need the later ones too.
            for work in self._backlog.works():
                if work.has_later_steps:
                    with contextlib.suppress(tenon.Error):
                        work.wait()
            self._streams.close()
            self._group.close()
        finally:
            self._backlog.clear()

    def abort(self) -> None:
        """Fails this group on all its members. The rank's other groups go on."""
        self._fail("aborted the process group")
        self.shutdown()

    def start_coalescing(self) -> None:
        """Each call still starts at once. The end gives one work that stands for them all."""
        self._batch = []

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch or [], None
        result = [tensor for work in batch for tensor in work._result]
        steps = [work for work in batch if not isinstance(work, _cuda.StreamWork)]
        if queued := [work for work in batch if isinstance(work, _cuda.StreamWork)]:
            # It comes last, so that a future is completed on a stream that has waited for it.
            steps.append(_cuda.StreamWork.joined(queued))
        return steps[0] if queued and len(steps) == 1 else Work(iter(steps), result)

    def barrier_naming_ranks(self, timeout: timedelta) -> None:
        """A negative timeout is PyTorch's way to give none."""
        seconds = timeout.total_seconds()
        with self._blocking():
            monitored_barrier(self._group, seconds if seconds >= 0 else self._group.timeout)

    # A batch of sends and receives arrives one at a time, so none of them may block. On a GPU too
    # they are therefore requests, which the host matches. An enqueued message would block at the
    # first use of a peer, and has no tags to choose by.

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        call = self._message("send", tensors, Call.input, self._group.send, dstRank, tag)
        return self._in_batch(Work(call.steps(), tensors))

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        name = "recvAnySource" if srcRank is None else "recv"
        # A message may be shorter than the tensor, whose other elements then keep their values.
        call = self._message(name, tensors, Call.in_place, self._group.recv, srcRank, tag)
        return self._in_batch(Receive(only(call.started), call.steps(), tensors))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return Operations.recv(self, tensors, None, tag)

    def _message(
        self,
        name: str,
        tensors: Tensors,
        stage: Callable[[Call, Tensor], Tensor],
        method: Callable[..., object],
        peer: int | None,
        tag: int,
    ) -> Call:
        call = Call(self._group, True)
        if profiler._is_profiler_enabled:
            call.event = Event(name, tensors, self._event_thread)
        try:
            tensor = only(tensors)
            if tensor.is_cuda and _cuda.is_capturing(tensor.device):
                raise ValueError(
                    "the host matches this back end's messages, so a CUDA graph cannot capture "
                    "them; use all_to_all, or the send and recv of a tenon.Group"
                )
            buffer = stage(call, tensor)
            if buffer.is_cuda and call._copies_back:
                call.copy_stream = self._streams.own("copies", buffer.device)
        except Exception as error:
            raise self._group._refuse(method.__name__, str(error)) from None
        call.run(method, buffer, peer, tag)
        return call

    def _launch(self, name: str, start: Start, args: Sequence[Any]) -> dist.Work:
        is_async = args[-1].asyncOp
        if is_async and (device := _cuda.device_of(args)) is not None:
            return self._in_batch(self._launch_aside(device, name, start, args))
        call = Call(self._group, is_async)
        result = self._start(call, name, start, args)
        if not call.is_async:
            call.finish()
            return self._done
        work = Work(call.steps(), result, self._backlog)
        if not is_async:
            with self._blocking():
                work.wait()
            return self._done
        work.has_later_steps = bool(call.later)
        self._backlog.add(work)
        if work.has_later_steps or call.event:
            # Its later steps, and the end of its event, must not depend on the caller's wait.
            work.get_future()
        return self._in_batch(work)

    def _launch_aside(
        self, device: torch.device, name: str, start: Start, args: Sequence[Any]
    ) -> Work:
        """An asynchronous call on a GPU is a plain one on the group's own stream."""
        call, held = Call(self._group, False), list(tensors_in(args))

        def enqueue() -> Tensors:
            result = self._start(call, name, start, args)
            call.finish()
            held.extend(tensors_in(call.factor))
            return result

        return self._streams.launch(device, held, enqueue)

    def _start(self, call: Call, name: str, start: Start, args: Sequence[Any]) -> Tensors:
        timeout = args[-1].timeout
        if profiler._is_profiler_enabled:
            # The input is the second argument, unless the call works in place.
            call.event = Event(name, args[:-1][:2][-1:], self._event_thread)
        if has_timeout := timeout > NO_TIMEOUT:
            self._group._set_collective_timeout(timeout)
        try:
            return start(self, call, *args)
        except tenon.InvalidArgumentError as error:
            raise self._refused(error, args) from None
        except tenon.Error:
            raise
        except Exception as error:
            raise self._refused(self._group._refuse(name, str(error)), args) from None
        finally:
            if has_timeout:
                self._group._set_collective_timeout(None)

    def _refused(self, error: Exception, args: Sequence[Any]) -> Exception:
        """Fails the group if the call was on a GPU. Its peers' kernels cannot see that this rank
        left it out, and would take the next call for it. A captured call has no such peers yet.

        A group that had failed before raises its first cause instead."""
        self._group.check()
        if (device := _cuda.device_of(args)) is not None and not _cuda.is_capturing(device):
            self._group._reject(str(error))
        return error

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[None]:
        """Around waits that make up a blocking call. Its caller has no work to wait for again, so a
        timeout or an interrupt fails the group."""
        try:
            yield
        except tenon.TimeoutError as error:
            self._group._fail(str(error), list(error.ranks), timed_out=True)
            raise
        except tenon.Error:
            raise
        except BaseException as error:
            self._fail(f"raised {type(error).__name__}")
            raise

    def _fail(self, deed: str) -> None:
        me = self._group.members[self._group.rank]
        self._group._fail(f"rank {me} {deed}", [me], timed_out=False)

    def _in_batch(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work
