"""Expert parallelism: sends tokens to the ranks that hold their experts, and the results back.

    exchange = Exchange(world, hidden=64, experts=8, top_k=2, max_tokens=128, dtype="float32")
    rows, handle = exchange.dispatch(tokens, ids, weights)
    results = tenon.gemm.grouped(rows.values, experts, offsets=rows.offsets, counts=rows.counts)
    output = exchange.combine(handle, results)

These calls have no gradient, so a backward pass through their results raises
`InvalidArgumentError`. `tenon.torch.ep` has the same two calls for autograd.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tenon import _arrays, _tenon
from tenon._arrays import check_shape
from tenon._tenon import Group, Handle, balanced_placement

__all__ = [
    "Combining",
    "Dispatching",
    "Exchange",
    "Footprint",
    "Handle",
    "Rows",
    "balanced_placement",
    "footprint",
]

_Array = TypeVar("_Array")

_NO_GRADIENT = "the calls of tenon.ep.Exchange have no gradient; to train, use tenon.torch.ep"


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows(Generic[_Array]):
    """The tokens that this rank's experts were picked for, one row for each pick.

    They are ordered by local expert, then by the token's rank, the token, and the pick. The arrays
    lie in the memory that dispatch filled, which it uses again once nothing refers to any of them.
    """

    values: _Array
    """(rows, hidden). In FP8, PyTorch's `float8_e4m3fn`, or its bytes in NumPy's `uint8`."""
    offsets: _Array
    """The first row of each local expert, followed by the total number of rows."""
    counts: _Array
    """The rows of each local expert, without its padding."""
    weights: _Array
    """The weight that combine will give each row."""
    scales: _Array | None
    """In FP8, each row's scales: one for every 128 values, or fewer at its end."""


class Exchange:
    """Dispatch and combine. One serves all the layers that have its shape.

    All members of `group` must make it with the same settings, and then make the same calls in the
    same order. If they do not, or if one passes a bad argument or dies, the exchange fails on all
    of them. Its calls never match the group's.
    """

    def __init__(
        self,
        group: Group,
        *,
        hidden: int,
        experts: int,
        top_k: int,
        max_tokens: int,
        dtype: object,
        mode: str | None = None,
        alignment: int = 1,
        placement: Sequence[Sequence[int]] | None = None,
        chunk: int | None = None,
        power_of_two_scales: bool = False,
    ) -> None:
        """`dtype` is float32, float16 or bfloat16, as a name or as NumPy's or PyTorch's type.

        `mode` is "throughput" or "low-latency", and `placement` lists the experts of each rank.
        """
        self._hidden, self._top_k, self._dtype = hidden, top_k, _arrays.type_name(dtype)
        settings = {
            "hidden": hidden,
            "experts": experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "dtype": self._dtype,
            "mode": mode,
            "alignment": alignment,
            "placement": placement,
            "chunk": chunk,
            "power_of_two_scales": power_of_two_scales,
        }
        self._native = _tenon.Exchange(group, settings)

    @property
    def mode(self) -> str:
        """How its tokens travel."""
        return self._native.mode

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their rows."""
        return self._native.local_experts

    def load(self) -> list[int]:
        """For each expert id, the rows that dispatches have brought to this rank."""
        return self._native.load()

    def reset_load(self) -> None:
        """Sets the load to zero."""
        self._native.reset_load()

    def dispatch(
        self, tokens: _Array, ids: object, weights: object, *, fp8: bool = False
    ) -> tuple[Rows[_Array], Handle]:
        """Sends each of `tokens` to its experts, and returns the tokens for this rank's.

        `ids` are int32 or int64, and -1 means no expert. `weights` are float32. Both have the shape
        (tokens, top_k). The handle serves any number of later calls.
        """
        with self._checking("dispatch"):
            self._check_picks(tokens, ids, weights)
        memory, handle = self._native.dispatch(tokens, ids, weights, fp8)
        rows = self._rows(tokens, memory, handle, fp8)
        # The weights act in combine, whose results are made from these values.
        return _without_gradient(rows, (tokens, weights), (weights,)), handle

    def dispatch_again(self, handle: Handle, tokens: _Array, *, fp8: bool = False) -> Rows[_Array]:
        """Dispatches other `tokens` with the routing in `handle`. It adds nothing to the load."""
        with self._checking("dispatch_again"):
            check_shape("tokens", tokens, tokens=_checked(handle).tokens, hidden=self._hidden)
        memory = self._native.dispatch_again(handle, tokens, fp8)
        return _without_gradient(self._rows(tokens, memory, handle, fp8), (tokens,), ())

    def combine(self, handle: Handle, results: _Array, *, out: _Array | None = None) -> _Array:
        """Returns `results`, laid out as the rows of `handle` were, to their tokens' ranks.

        Each token gets the weighted sum of its results, or zeros if it had no expert.
        """
        return self._combine("combine", handle, results, out)

    def combine_unweighted(
        self, handle: Handle, results: _Array, *, out: _Array | None = None
    ) -> _Array:
        """Like `combine`, with every weight one."""
        return self._combine("combine_unweighted", handle, results, out)

    def combine_scalars(self, handle: Handle, scalars: _Array) -> _Array:
        """Returns one float32 for each row to its token's rank, laid out as the weights were."""
        with self._checking("combine_scalars"):
            check_shape("scalars", scalars, rows=_checked(handle).rows)
            out = _arrays.new(scalars, (handle.tokens, self._top_k), "float32")
        self._native.combine("combine_scalars", handle, scalars, out)
        return _arrays.forbid_backward(out, _NO_GRADIENT, scalars)

    def send_dispatch(
        self, tokens: _Array, ids: object, weights: object, *, fp8: bool = False
    ) -> Dispatching[_Array]:
        """The first half of `dispatch`, in low-latency mode. It never waits for a peer.

        The arguments may be changed as soon as it returns. The exchange's next call must be
        `receive` on the result, so to have two calls in flight, make two exchanges.
        """
        with self._checking("send_dispatch"):
            self._check_picks(tokens, ids, weights)
            placeholders = _placeholder(tokens), _placeholder(weights)
        fp8 = self._native.send_dispatch(tokens, ids, weights, fp8)
        return Dispatching(self, *placeholders, fp8)

    def send_combine(self, handle: Handle, results: _Array) -> Combining[_Array]:
        """The first half of `combine`, with the same rules as `send_dispatch`."""
        with self._checking("send_combine"):
            check_shape("results", results, rows=_checked(handle).rows, hidden=self._hidden)
            placeholder = _placeholder(results)
        self._native.send_combine(handle, results)
        return Combining(self, handle, placeholder)

    def _combine(self, call: str, handle: Handle, results: _Array, out: _Array | None) -> _Array:
        with self._checking(call):
            check_shape("results", results, rows=_checked(handle).rows, hidden=self._hidden)
            out = self._output(results, handle, out)
        self._native.combine(call, handle, results, out)
        return _arrays.forbid_backward(out, _NO_GRADIENT, results)

    def _check_picks(self, tokens: object, ids: object, weights: object) -> None:
        count, _ = check_shape("tokens", tokens, tokens=None, hidden=self._hidden)
        check_shape("ids", ids, tokens=count, top_k=self._top_k)
        check_shape("weights", weights, tokens=count, top_k=self._top_k)

    def _output(self, like: _Array, handle: Handle, out: _Array | None) -> _Array:
        """The caller's `out` if its shape is right, or a new array if there is none."""
        if out is None:
            return _arrays.new(like, (handle.tokens, self._hidden))
        check_shape("out", out, tokens=handle.tokens, hidden=self._hidden)
        return out

    @contextmanager
    def _checking(self, call: str) -> Iterator[None]:
        """Tells the peers if `call` goes wrong here, since they may be waiting for it."""
        try:
            yield
        except Exception as error:
            self._native.reject(call, str(error))

    def _rows(
        self, like: _Array, memory: _tenon.RowsMemory, handle: Handle, fp8: bool
    ) -> Rows[_Array]:
        values, offsets, counts, weights, scales = memory.spans
        rows, experts = handle.rows, counts[1] // 4
        e4m3 = "float8_e4m3fn" if _arrays.is_tensor(like) else "uint8"

        def over(span: tuple[int, int], dtype: str | None, *shape: int) -> _Array:
            return _arrays.over(like, memory, span, shape, dtype)

        return Rows(
            values=over(values, e4m3 if fp8 else None, rows, self._hidden),
            # Signed, since PyTorch can do little with unsigned integers.
            offsets=over(offsets, "int32", experts + 1),
            counts=over(counts, "int32", experts),
            weights=over(weights, "float32", rows),
            scales=over(scales, "float32", rows, -(-self._hidden // 128)) if fp8 else None,
        )


class _Half:
    """A call that has been sent, and can be received once."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        # Never released, so that only one thread can ever take it.
        self._received = threading.Lock()

    def _claim(self, call: str) -> None:
        """Refuses a second `receive`, which would take the rows or results of a later call."""
        if not self._received.acquire(blocking=False):
            problem = f"`receive` was called twice; call `send_{call}` again before each"
            self._exchange._native.reject(call, problem)


class Dispatching(_Half, Generic[_Array]):
    """What `Exchange.send_dispatch` returns. If it is not received, the next call fails."""

    def __init__(self, exchange: Exchange, tokens: _Array, weights: object, fp8: bool) -> None:
        super().__init__(exchange)
        self._tokens, self._weights, self._fp8 = tokens, weights, fp8

    def receive(self) -> tuple[Rows[_Array], Handle]:
        """Waits for the other ranks' tokens, and returns what `Exchange.dispatch` does."""
        self._claim("dispatch")
        memory, handle = self._exchange._native.receive_dispatch()
        rows = self._exchange._rows(self._tokens, memory, handle, self._fp8)
        return _without_gradient(rows, (self._tokens, self._weights), (self._weights,)), handle


class Combining(_Half, Generic[_Array]):
    """What `Exchange.send_combine` returns. If it is not received, the next call fails."""

    def __init__(self, exchange: Exchange, handle: Handle, results: _Array) -> None:
        super().__init__(exchange)
        self._handle, self._results = handle, results

    def receive(self, *, out: _Array | None = None) -> _Array:
        """Waits for the other ranks' results, and returns what `Exchange.combine` does."""
        self._claim("combine")
        with self._exchange._checking("combine"):
            out = self._exchange._output(self._results, self._handle, out)
        self._exchange._native.receive_combine(self._handle, out)
        return _arrays.forbid_backward(out, _NO_GRADIENT, self._results)


@dataclass(frozen=True)
class Footprint:
    """The most memory that an exchange needs on this rank, whatever its calls bring."""

    window_bytes: int
    """Its window, which it holds from start to end."""
    scratch_bytes: int
    """All that it holds besides, such as its tables and copies of this rank's tokens."""
    handle_bytes: int
    """The routing in one `Handle`."""
    rows_bytes: int
    """One `Rows`, when `max_rows` come."""
    mapped_bytes: int
    """The address space in which it maps its peers' memory, which is in their own footprints."""
    max_rows: int
    """The most rows that one dispatch can bring, padding included."""


def footprint(
    group: Group,
    *,
    hidden: int,
    experts: int,
    top_k: int,
    max_tokens: int,
    dtype: object,
    mode: str | None = None,
    alignment: int = 1,
    placement: Sequence[Sequence[int]] | None = None,
    chunk: int | None = None,
    power_of_two_scales: bool = False,
) -> Footprint:
    """The most memory that an `Exchange` of these arguments would need. No peer takes part."""
    settings = {
        "hidden": hidden,
        "experts": experts,
        "top_k": top_k,
        "max_tokens": max_tokens,
        "dtype": _arrays.type_name(dtype),
        "mode": mode,
        "alignment": alignment,
        "placement": placement,
        "chunk": chunk,
        "power_of_two_scales": power_of_two_scales,
    }
    return Footprint(*_tenon.footprint(group, settings))


def _placeholder(array: _Array) -> _Array:
    """An empty array of the same kind and type, which requires a gradient if `array` does.

    A second half needs to know no more than that, and so does not keep the first's arrays alive.
    """
    return _arrays.forbid_backward(_arrays.new(array, (0,)), _NO_GRADIENT, array)


def _checked(handle: Handle) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError(f"`handle` must come from Exchange.dispatch, but is {handle!r}")
    return handle


def _without_gradient(
    rows: Rows[_Array], of_values: tuple[object, ...], of_weights: tuple[object, ...]
) -> Rows[_Array]:
    """`rows`, whose values and weights were made from the given arrays."""
    values = _arrays.forbid_backward(rows.values, _NO_GRADIENT, *of_values)
    weights = _arrays.forbid_backward(rows.weights, _NO_GRADIENT, *of_weights)
    is_unchanged = values is rows.values and weights is rows.weights
    return rows if is_unchanged else replace(rows, values=values, weights=weights)
