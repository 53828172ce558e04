"""Events for `torch.profiler`, such as "tenon:all_reduce", in the form that Gloo's have."""

from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor


class Event:
    """An event that begins now, with the shapes of `inputs`.

    The profiler takes an event for asynchronous, and leaves it out of its caller's own time, only
    if it ends on another thread than it began on. `executor` has that thread.
    """

    def __init__(self, name: str, inputs: Sequence[Tensor], executor: Executor) -> None:
        self._executor = executor
        self._ended = torch.futures.Future[None]()
        # No public call records shapes, or carries the profiler's state to another thread.
        record = torch._C._autograd._record_function_with_args_enter(f"tenon:{name}", *inputs)
        with torch._C.DisableTorchFunction():
            torch.ops.profiler._call_end_callbacks_on_jit_fut(record, self._ended)

    def end(self) -> None:
        self._executor.submit(self._ended.set_result, None).result()
