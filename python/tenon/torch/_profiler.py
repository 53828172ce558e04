"""Events for `torch.profiler`, such as "tenon:all_reduce", in the form that Gloo's have."""

from collections.abc import Iterator
from concurrent.futures import Executor

import torch
from torch import Tensor


def _tensors_in(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _tensors_in(item)


class Event:
    """An event that begins now, with the shapes of the tensors in `inputs`, at any depth.

    The profiler takes an event for asynchronous, and leaves it out of its caller's own time, only
    if it ends on another thread than it began on. `executor` has that thread.
    """

    def __init__(self, name: str, inputs: object, executor: Executor) -> None:
        self._executor = executor
        self._ended = torch.futures.Future[None]()
        # No public call records shapes, or carries the profiler's state to another thread.
        record = torch._C._autograd._record_function_with_args_enter(
            f"tenon:{name}", *_tensors_in(inputs)
        )
        with torch._C.DisableTorchFunction():
            torch.ops.profiler._call_end_callbacks_on_jit_fut(record, self._ended)

    def end(self) -> None:
        self._executor.submit(self._ended.set_result, None).result()
