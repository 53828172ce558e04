"""Events for `torch.profiler`, such as "tenon:all_reduce", in the form that Gloo's have."""

import functools
import threading
from concurrent.futures import Executor

import torch
from torch.autograd import profiler

from ._staging import tensors_in

_open: set["Event"] = set()
_ending = threading.RLock()


class Event:
    """An event that begins now, with the shapes of the tensors in `inputs`, at any depth.

    The profiler takes an event for asynchronous, and leaves it out of its caller's own time, only
    if it ends on another thread than it began on. `executor` has that thread.
    """

    def __init__(self, name: str, inputs: object, executor: Executor) -> None:
        _end_events_before_the_profiler_stops()
        self._executor = executor
        self._ended = torch.futures.Future[None]()
        # No public call records shapes, or carries the profiler's state to another thread.
        record = torch._C._autograd._record_function_with_args_enter(
            f"tenon:{name}", *tensors_in(inputs)
        )
        with torch._C.DisableTorchFunction():
            torch.ops.profiler._call_end_callbacks_on_jit_fut(record, self._ended)
        _open.add(self)

    def end(self) -> None:
        with _ending:
            if self not in _open:
                return
            _open.remove(self)
            try:
                ended = self._executor.submit(self._ended.set_result, None)
            except RuntimeError:
                # An executor takes no work once the interpreter has begun to exit.
                self._ended.set_result(None)
            else:
                ended.result()


@functools.cache
def _end_events_before_the_profiler_stops() -> None:
    """An event that ended later would write to memory that the profiler has freed, and PyTorch has
    no public hook for its stopping."""
    original = vars(profiler)["_disable_profiler"]

    @functools.wraps(original)
    def disable_profiler() -> object:
        with _ending:
            for event in list(_open):
                event.end()
            return original()

    vars(profiler)["_disable_profiler"] = disable_profiler
