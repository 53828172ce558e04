"""Calls in flight, and the thread that completes their futures."""

import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

import tenon

from ._staging import Staging


class Work(dist.Work):  # type: ignore[misc]
    """Requests, and the copies that follow them. Whichever thread waits first completes it.

    Only a collective has a `waiter`: sends and receives end in no order that one could follow.
    """

    def __init__(
        self,
        requests: Sequence[tenon.Request],
        staging: Staging,
        result: Sequence[Tensor],
        waiter: "Waiter | None" = None,
        after: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self._requests, self._staging, self._result = requests, staging, list(result)
        self._waiter, self._after = waiter, after
        self._lock = threading.Lock()
        self._received: tenon.Received | None = None
        self._error: Exception | None = None
        self._future: torch.futures.Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Zero means the group's timeout. After a timeout the work can be waited for again."""
        limit = timeout.total_seconds() if timeout and timeout > timedelta(0) else None
        # Whoever holds the lock gives up at the group's timeout.
        if not self._lock.acquire(timeout=min(limit or -1, threading.TIMEOUT_MAX)):
            raise tenon.TimeoutError(f"the call was not complete after {limit} s")
        try:
            if self._error is not None:
                raise self._error
            for request in self._requests:
                self._received = request.wait(limit)
            for work in self._after:
                work.wait(timeout)
            self._staging.finish()
            self._requests = self._after = ()
            if self._waiter is not None:
                self._waiter.unfinished.pop(self, None)
        except tenon.TimeoutError:
            raise
        except Exception as error:
            self._error = error
            raise
        finally:
            self._lock.release()
        return True

    def is_completed(self) -> bool:
        if self._lock.locked():
            return not self._requests
        try:
            return self._error is not None or (
                all(request.test() for request in self._requests)
                and all(work.is_completed() for work in self._after)
                and self.wait()
            )
        except Exception as error:
            self._error = error
            return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        self.wait()
        if self._received is None:
            raise RuntimeError("only a receive has a source rank")
        return self._received.source

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            promise = torch.futures.Future()
            # C++ takes an exception that was set from Python for a value, and DDP then crashes.
            # One that a callback raises is a true error.
            self._future = promise.then(lambda done: done.wait())
            if not self._requests:
                self._complete(promise)
            elif self._waiter is None:
                self._requests[0].add_done_callback(lambda _: self._complete(promise))
            else:
                self._waiter.submit(lambda: self._complete(promise))
        return self._future

    def _complete(self, promise: torch.futures.Future) -> None:
        try:
            self.wait()
        except Exception as error:
            self._error = error
            promise.set_exception(error)
        else:
            promise.set_result(self._result)


class Waiter:
    """One group's collectives in flight, and a thread that waits in turn for those with futures.

    Waiting is what gives a future its timeout. The thread starts on first use, and is a daemon,
    since exit must not wait for a peer that never calls.
    """

    def __init__(self) -> None:
        # A set, from the oldest on.
        self.unfinished: dict[Work, None] = {}
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tenon-futures", daemon=True)
        self._lock = threading.Lock()
        self._is_stopping = False

    def track(self, work: Work) -> Work:
        """Also lets go of older work that is over, since nobody may ever wait for it."""
        for older in list(self.unfinished):
            if not older.is_completed():
                break
            self.unfinished.pop(older, None)
        self.unfinished[work] = None
        return work

    def submit(self, job: Callable[[], object]) -> None:
        # A callback may start a collective and wait for its future, as PowerSGD's hook does.
        if threading.current_thread() is not self._thread:
            with self._lock:
                if not self._is_stopping:
                    if self._thread.ident is None:
                        self._thread.start()
                    return self._jobs.put(job)
        job()

    def stop(self, patience: float) -> bool:
        """Lets the thread finish what has been submitted, and says whether it did so in time."""
        with self._lock:
            self._is_stopping = True
            self._jobs.put(None)
        if threading.current_thread() is self._thread or not self._thread.is_alive():
            return True
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            # The job holds tensors, which must not live until the next one comes.
            del job
