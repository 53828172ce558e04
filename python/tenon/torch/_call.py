"""One of PyTorch's calls, which is any number of Tenon's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

import tenon

from ._profiler import Event
from ._staging import Staging
from ._work import Step

# By the hash of PyTorch's operation, which is its number, and the quickest thing to ask it for.
OPS = {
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

# PyTorch's tags are 31 bits wide, so no user's message has one from here up.
OWN_TAGS = 1 << 31


class Call(Staging):
    """The buffers and the requests of a call."""

    event: Event | None = None
    # Steps that start only when the `started` ones have ended.
    later: Iterable[Step] = ()
    # The stream for the copies back, if they are on a GPU and any thread may come to make them.
    copy_stream: torch.cuda.Stream | None = None

    def __init__(self, group: tenon.Group, is_async: bool) -> None:
        Staging.__init__(self)
        self.group, self.is_async = group, is_async
        self.started: list[Step] = []

    def run(self, method: Callable[..., Any], *args: object, **keywords: object) -> None:
        if self.is_async:
            self.started.append(method(*args, async_op=True, **keywords))
        else:
            method(*args, **keywords)

    def steps(self) -> Iterator[Step]:
        yield from self.started
        yield from self.later
        self.finish()

    def finish(self) -> None:
        if self.copy_stream is None:
            self.copy_back()
        else:
            # The staged tensors must outlive the copies, since they are another stream's.
            staged = self._copies_back
            with torch.cuda.stream(self.copy_stream):
                self.copy_back()
            self.copy_stream.synchronize()
            del staged
        if self.event is not None:
            self.event.end()

    def reduction(self, op: dist.ReduceOp) -> str:
        """Tenon's name for `op`. Call it before staging the operands, which it may have scaled."""
        if name := OPS.get(hash(op)):
            return name
        # Before PyTorch 2.13 only the pickled form has the factor.
        kind, factor = cast(tuple[object, Tensor | float], op.__getstate__())
        if kind != dist.ReduceOp.PREMUL_SUM:
            raise ValueError(f"there is no reduction {kind}; use one such as ReduceOp.SUM")
        if isinstance(factor, Tensor):
            # Reading a factor that is on a GPU would wait for its stream.
            factor = factor.detach().reshape(()) if factor.is_cuda else factor.item()
        self.factor = factor
        return "sum"

    def per_rank(self, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(blocks) != self.group.size:
            raise ValueError(
                f"a list has {len(blocks)} tensors, for {self.group.size} ranks; pass one for each"
            )
        return blocks

    def split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Counts of elements for counts of rows. No counts mean even parts."""
        size, length = self.group.size, tensor.shape[0] if tensor.dim() else 1
        rows = rows or [length // size] * size
        if sum(rows) != length or min(rows) < 0:
            raise ValueError(
                f"{length} rows cannot be split into {list(rows)}; pass split sizes that add up"
            )
        return [count * math.prod(tensor.shape[1:]) for count in rows]
