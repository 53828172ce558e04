"""Calls in flight, as PyTorch waits for them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

import tenon

Future = torch.futures.Future[Any]
Step: TypeAlias = "tenon.Request | Work"

# PyTorch gives this or less for a timeout that was left out.
NO_TIMEOUT = timedelta(0)

# Its `runs_callbacks` is set on the one thread that completes futures. `_patches` sets the rest.
this_thread = threading.local()


class Work(dist.Work):
    """A call in flight, as a series of steps to wait for.

    Whichever thread first sees a step end asks `steps` for the next. So the code between two steps,
    such as the copies after the last, runs once and on any thread.
    """

    # Whether some of its steps start only once others have ended.
    has_later_steps = False

    def __init__(
        self, steps: Iterator[Step], result: Sequence[Tensor], backlog: "Backlog | None" = None
    ) -> None:
        """A collective is in its group's `backlog` until it is over."""
        super().__init__()
        self._steps, self._result, self._backlog = steps, list(result), backlog
        self._advancing = threading.Lock()
        self._error: BaseException | None = None
        self._future: Future | None = None
        self._step = next(steps, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Zero means the call's own timeout. After a timeout the work can be waited for again."""
        limit = timeout if timeout and timeout > NO_TIMEOUT else None
        step = self._after(None)
        while step is not None:
            step.wait(limit)
            step = self._after(step)
        return True

    def test(self) -> bool:
        """Whether it is complete. Like a request's, this raises if it has failed."""
        return self._first_pending() is None

    def is_completed(self) -> bool:
        try:
            return self.test()
        except tenon.Error:
            return True

    def exception(self) -> tenon.Error | None:
        try:
            self.test()
        except tenon.Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def source_rank(self) -> int:
        raise RuntimeError("only a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Future:
        if (found := getattr(this_thread, "found", None)) is not None:
            found.append(self)
            return torch.futures.Future()
        if self._future is None:
            self._future = self._new_future()
        return self._future

    def _new_future(self) -> Future:
        # A future orders the streams of its callbacks only if it knows its GPUs.
        gpus = {tensor.device for tensor in self._result if tensor.is_cuda}
        promise: Future = torch.futures.Future(devices=list(gpus))
        # C++ takes an exception that was set from Python for a value, and DDP then crashes. One
        # that a callback raises is a true error.
        self._future = future = promise.then(lambda done: done.wait())
        # A callback may start a collective and wait for its future, as PowerSGD's hook does. No
        # other thread would complete that.
        is_nested = self._backlog is not None and hasattr(this_thread, "runs_callbacks")
        self._fulfil(promise, self if is_nested else None)
        return future

    def add_done_callback(self, callback: Callable[["Work"], None]) -> None:
        self.get_future().add_done_callback(lambda _: callback(self))

    def _fulfil(self, promise: Future, awaited: "Step | None") -> None:
        """Waits for `awaited`, and then completes `promise` or has a callback go on from there."""

        def resume(step: Step) -> None:
            if isinstance(step, tenon.Request):
                this_thread.runs_callbacks = True
            self._fulfil(promise, step)

        try:
            if awaited is not None:
                awaited.wait()
                # A step on a GPU's stream counts as ended once it has been waited for.
                self._after(awaited)
            pending = self._first_pending()
        except Exception as error:
            promise.set_exception(error)
            return
        if pending is None:
            promise.set_result(self._result)
        else:
            pending.add_done_callback(resume)

    def _first_pending(self) -> "Step | None":
        step = self._after(None)
        while step is not None and step.test():
            step = self._after(step)
        return step

    def _after(self, ended: "Step | None") -> "Step | None":
        """The step to wait for, now that `ended` has ended, or `None` after the last."""
        with self._advancing:
            if ended is not None and ended is self._step and self._error is None:
                try:
                    self._step = next(self._steps, None)
                except BaseException as error:
                    # A generator that has raised is exhausted, which would pass for success.
                    self._error = error
            if self._backlog is not None and (self._step is None or self._error is not None):
                self._backlog.discard(self)
            if self._error is not None:
                raise self._error
            return self._step


class _Done(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


DONE = _Done(iter(()), ())


class Receive(Work):
    """A receive, whose first step is `request`."""

    def __init__(
        self, request: tenon.Request, steps: Iterator[Step], result: Sequence[Tensor]
    ) -> None:
        super().__init__(steps, result)
        self._request = request

    def wait(self, timeout: timedelta | None = None) -> bool:
        """`dist.recv` is a wait with no timeout of its own. Once that fails, the caller has no work
        to wait for again, so the receive must not go on to take a message."""
        try:
            return super().wait(timeout)
        except BaseException:
            if not timeout:
                self._request._withdraw()
            raise

    def source_rank(self) -> int:
        received = self._request.wait()
        return super().source_rank() if received is None else received.source


class Backlog:
    """A group's collectives that are not known to be over, from the oldest on."""

    def __init__(self) -> None:
        self._works: OrderedDict[Work, None] = OrderedDict()
        self._lock = threading.Lock()

    def works(self) -> list[Work]:
        with self._lock:
            return list(self._works)

    def add(self, work: Work) -> None:
        """Also lets go of older work that is over, since nobody may ever wait for it."""
        while True:
            with self._lock:
                oldest = next(iter(self._works), None)
            if oldest is None or oldest._future is not None or not oldest.is_completed():
                break
            self.discard(oldest)
        with self._lock:
            self._works[work] = None

    def discard(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)

    def clear(self) -> None:
        with self._lock:
            self._works.clear()
