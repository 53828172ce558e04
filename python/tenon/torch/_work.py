"""Calls in flight, as PyTorch waits for them."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tenon

from ._staging import Staging

Future = torch.futures.Future[Any]

# Its `runs_callbacks` is set on the one thread that completes futures.
_thread = threading.local()


class Work(dist.Work):
    """Requests, and the copies that follow them. Whichever thread first sees them end makes those.

    A collective belongs to its group's `backlog` until then. A barrier comes `after` the backlog.
    """

    def __init__(
        self,
        requests: Sequence[tenon.Request],
        staging: Staging,
        result: Sequence[Tensor],
        backlog: "Backlog | None" = None,
        after: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self._requests, self._staging, self._result = requests, staging, list(result)
        self._backlog, self._after = backlog, after
        self._copying = threading.Lock()
        self._future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Zero means the group's timeout. After a timeout the work can be waited for again."""
        for request in self._requests:
            request.wait(timeout if timeout and timeout > timedelta(0) else None)
        for work in self._after:
            work.wait(timeout)
        self._after = ()
        with self._copying:
            self._staging.finish()
        if self._backlog is not None:
            self._backlog.pop(self, None)
        return True

    def is_completed(self) -> bool:
        try:
            return (
                all(request.test() for request in self._requests)
                and all(work.is_completed() for work in self._after)
                and self.wait()
            )
        except tenon.Error:
            return True

    def exception(self) -> tenon.Error | None:
        try:
            for request in self._requests:
                request.test()
        except tenon.Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        received = self._requests[0].wait() if self._requests else None
        if received is None:
            raise RuntimeError("only a receive has a source rank")
        return received.source

    source_rank = _source_rank

    def get_future(self) -> Future:
        if self._future is None:
            promise: Future = torch.futures.Future()
            # C++ takes an exception that was set from Python for a value, and DDP then crashes.
            # One that a callback raises is a true error.
            self._future = promise.then(lambda done: done.wait())
            # A callback may start a collective and wait for its future, as PowerSGD's hook does.
            # No other thread would complete that.
            is_nested = self._backlog is not None and hasattr(_thread, "runs_callbacks")
            self._complete(promise, () if is_nested else self._requests)
        return self._future

    def _complete(self, promise: Future, awaited: Sequence[tenon.Request]) -> None:
        def resume(_: tenon.Request) -> None:
            _thread.runs_callbacks = True
            self._complete(promise, awaited[1:])

        if awaited:
            return awaited[0].add_done_callback(resume)
        try:
            self.wait()
        except Exception as error:
            promise.set_exception(error)
        else:
            promise.set_result(self._result)


class _Done(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


# What a blocking call returns. C++ would crash on `None`, and a new `Work` takes microseconds.
DONE = _Done((), Staging(), ())


class Receive(Work):
    """`dist.recv` is a wait with no timeout of its own. Once that fails, the caller has no work to
    wait for again, so the receive must not go on to take a message."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not timeout:
                self._requests[0]._withdraw()
            raise


class Backlog(dict[Work, None]):
    """A group's collectives that are not known to be complete, from the oldest on."""

    def add(self, work: Work) -> Work:
        """Also lets go of older work that is over, since nobody may ever wait for it."""
        for older in list(self):
            if older._future is not None or not older.is_completed():
                break
            self.pop(older, None)
        self[work] = None
        return work
