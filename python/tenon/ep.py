"""Expert parallelism: sends tokens to the ranks that hold their experts, and the results back.

    exchange = Exchange(world, hidden=64, experts=8, top_k=2, max_tokens=128, dtype="float32")
    rows, handle = exchange.dispatch(tokens, ids, weights)
    results = tenon.gemm.grouped(rows.values, experts, offsets=rows.offsets, counts=rows.counts)
    output = exchange.combine(handle, results)

These calls have no gradient, so a backward pass through their results raises
`InvalidArgumentError`. `tenon.torch.ep` has the same two calls for autograd.

An exchange with a `device` takes arrays on that GPU. Each call is queued on their stream, or on
`stream`, and returns before it has run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Generic, TypeVar, cast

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

# The type of offsets and counts. It is signed, since PyTorch can do little with unsigned integers.
_INDEX = "int32"

_NO_GRADIENT = "the calls of tenon.ep.Exchange have no gradient; to train, use tenon.torch.ep"


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows(Generic[_Array]):
    """The tokens that this rank's experts were picked for, one row for each pick.

    They are ordered by local expert, then by the token's rank, the token, and the pick. On the host
    the arrays lie in the memory that dispatch filled, which it uses again once nothing refers to
    any of them. In low-latency mode on a GPU they have room for the most rows that can come, and
    the last offset says how many did.
    """

    values: _Array
    """(rows, hidden). In FP8, PyTorch's `float8_e4m3fn`, or elsewhere its bytes as `uint8`.

    If every rank is on an AMD gfx942, PyTorch's are `float8_e4m3fnuz` instead.
    """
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
        device: object = None,
        multiprocessors: int | None = None,
    ) -> None:
        """`dtype` is float32, float16 or bfloat16, as a name or as NumPy's or PyTorch's type.

        `mode` is "throughput" or "low-latency", and `placement` lists the experts of each rank.

        `device` is "gpu", "cuda:1", a GPU's number or PyTorch's device, for tokens on that GPU.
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
            "device": device,
            "multiprocessors": multiprocessors,
        }
        self._native = _tenon.Exchange(group, settings)
        self._prefers_fnuz = self._native.prefers_fnuz

    @property
    def mode(self) -> str:
        """How its tokens travel."""
        return self._native.mode

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their rows."""
        return self._native.local_experts

    @property
    def multiprocessors(self) -> int | None:
        """The most multiprocessors that the kernels of later calls take. None is all."""
        return self._native.multiprocessors

    @multiprocessors.setter
    def multiprocessors(self, cap: int | None) -> None:
        self._native.multiprocessors = cap

    @property
    def timeout(self) -> float:
        """The longest that a call waits for a peer, in seconds. It starts as the group's, and is
        set as that is."""
        return self._native.timeout

    @timeout.setter
    def timeout(self, timeout: float | str | timedelta) -> None:
        self._native.timeout = timeout

    def check(self) -> None:
        """Raises the first cause if the exchange has failed, as a call on a GPU can after it has
        returned, or in a graph's replay. It does not wait, so synchronise the stream first."""
        self._native.check()

    def load(self) -> list[int]:
        """For each expert id, the rows that dispatches have brought to this rank. On a GPU it waits
        for the stream of the latest call."""
        return self._native.load()

    def reset_load(self) -> None:
        """Sets the load to zero."""
        self._native.reset_load()

    def dispatch(
        self,
        tokens: _Array,
        ids: object,
        weights: object,
        *,
        fp8: bool = False,
        stream: object = None,
    ) -> tuple[Rows[_Array], Handle]:
        """Sends each of `tokens` to its experts, and returns the tokens for this rank's.

        `ids` are int32 or int64, and -1 means no expert. `weights` are float32. Both have the shape
        (tokens, top_k). The handle serves any number of later calls.
        """
        with self._checking("dispatch"):
            self._check_picks(tokens, ids, weights)
        new = _NewRows(self._hidden, tokens, fp8, self._is_fnuz(tokens), stream)
        memory, handle = self._native.dispatch(
            (tokens, ids, weights), (fp8, new.is_fnuz), new, stream
        )
        # The weights act in combine, whose results are made from these values.
        return _without_gradient(new.rows(memory, handle), (tokens, weights), (weights,)), handle

    def dispatch_again(
        self, handle: Handle, tokens: _Array, *, fp8: bool = False, stream: object = None
    ) -> Rows[_Array]:
        """Dispatches other `tokens` with the routing in `handle`. It adds nothing to the load."""
        with self._checking("dispatch_again"):
            check_shape("tokens", tokens, tokens=_checked(handle).tokens, hidden=self._hidden)
        new = _NewRows(self._hidden, tokens, fp8, self._is_fnuz(tokens), stream)
        memory = self._native.dispatch_again(handle, tokens, (fp8, new.is_fnuz), new, stream)
        return _without_gradient(new.rows(memory, handle), (tokens,), ())

    def combine(
        self, handle: Handle, results: _Array, *, out: _Array | None = None, stream: object = None
    ) -> _Array:
        """Returns `results`, laid out as the rows of `handle` were, to their tokens' ranks.

        Each token gets the weighted sum of its results, or zeros if it had no expert.
        """
        return self._combine("combine", handle, results, out, stream)

    def combine_unweighted(
        self, handle: Handle, results: _Array, *, out: _Array | None = None, stream: object = None
    ) -> _Array:
        """Like `combine`, with every weight one."""
        return self._combine("combine_unweighted", handle, results, out, stream)

    def combine_scalars(self, handle: Handle, scalars: _Array) -> _Array:
        """Returns one float32 for each row to its token's rank, laid out as the weights were."""
        with self._checking("combine_scalars"):
            check_shape("scalars", scalars, rows=_checked(handle).rows)
            out: _Array = _arrays.new(scalars, (handle.tokens, self._top_k), "float32")
        self._native.combine("combine_scalars", handle, scalars, out, None)
        return _arrays.forbid_backward(out, _NO_GRADIENT, scalars)

    def send_dispatch(
        self,
        tokens: _Array,
        ids: object,
        weights: object,
        *,
        fp8: bool = False,
        stream: object = None,
    ) -> Dispatching[_Array]:
        """The first half of `dispatch`. It never waits for a peer.

        The arguments may be changed as soon as it returns. The exchange's next call must be
        `receive` on the result, so to have two calls in flight, make two exchanges.

        In throughput mode it copies its arguments. On the host a thread then makes the call, and on
        a GPU `receive` does.
        """
        with self._checking("send_dispatch"):
            self._check_picks(tokens, ids, weights)
            like, like_weights = _placeholder(tokens, stream), _placeholder(weights, stream)
        is_fnuz = self._is_fnuz(tokens)
        fp8 = self._native.send_dispatch((tokens, ids, weights), (fp8, is_fnuz), stream)
        new = _NewRows(self._hidden, like, fp8, is_fnuz, stream, _arrays.converter(tokens))
        return Dispatching(self, new, like_weights)

    def send_combine(
        self, handle: Handle, results: _Array, *, stream: object = None
    ) -> Combining[_Array]:
        """The first half of `combine`, with the same rules as `send_dispatch`."""
        with self._checking("send_combine"):
            check_shape("results", results, rows=_checked(handle).rows, hidden=self._hidden)
            like = _placeholder(results, stream)
        self._native.send_combine(handle, results, stream)
        return Combining(self, handle, like, stream, _arrays.converter(results))

    def _combine(
        self, call: str, handle: Handle, results: _Array, out: _Array | None, stream: object
    ) -> _Array:
        with self._checking(call):
            check_shape("results", results, rows=_checked(handle).rows, hidden=self._hidden)
            output = self._output(results, handle, out, stream)
        self._native.combine(call, handle, results, output, stream)
        if out is None and isinstance(output, _tenon.GpuArray):
            output = _arrays.converter(results)(output)
        return _arrays.forbid_backward(output, _NO_GRADIENT, results)

    def _is_fnuz(self, tokens: object) -> bool:
        """Only PyTorch's types can say which variant FP8 is, so plain bytes are always e4m3."""
        return self._prefers_fnuz and _arrays.is_tensor(tokens)

    def _check_picks(self, tokens: object, ids: object, weights: object) -> None:
        count, _ = check_shape("tokens", tokens, tokens=None, hidden=self._hidden)
        check_shape("ids", ids, tokens=count, top_k=self._top_k)
        check_shape("weights", weights, tokens=count, top_k=self._top_k)

    def _output(self, like: _Array, handle: Handle, out: _Array | None, stream: object) -> _Array:
        """The caller's `out` if its shape is right, or a new array if there is none."""
        if out is None:
            return cast(_Array, _arrays.new(like, (handle.tokens, self._hidden), stream=stream))
        check_shape("out", out, tokens=handle.tokens, hidden=self._hidden)
        return out

    @contextmanager
    def _checking(self, call: str) -> Iterator[None]:
        """Tells the peers if `call` goes wrong here, since they may be waiting for it."""
        try:
            yield
        except Exception as error:
            self._native.reject(call, str(error))


@dataclass
class _NewRows(Generic[_Array]):
    """Makes the `Rows` of one dispatch, with arrays of the same kind as `like`."""

    hidden: int
    like: _Array
    fp8: bool
    is_fnuz: bool
    stream: object
    convert: Callable[[Any], Any] | None = None
    """The `converter` of the tokens, if `like` only stands in for them."""
    _made: dict[str, Any] = field(init=False, default_factory=dict)

    def __call__(self, name: str, count: int) -> object:
        """A new array of `count` elements, for a dispatch on a GPU to fill."""
        shape: tuple[int, ...] = (count,)
        dtype: str | None = _INDEX if name in ("offsets", "counts") else "float32"
        if name == "values":
            shape, dtype = (count // self.hidden, self.hidden), self._value_type()
        elif name == "scales":
            shape = (count // self._blocks(), self._blocks())
        self._made[name] = _arrays.new(self.like, shape, dtype, stream=self.stream)
        return self._made[name]

    def rows(self, memory: _tenon.RowsMemory | None, handle: Handle) -> Rows[_Array]:
        """The rows of a dispatch that has returned, which on the host lie in `memory`."""
        if memory is None:
            convert = self.convert or _arrays.converter(self.like)
            # Dispatch does not ask for an array that has no elements.
            names = ["values", "offsets", "counts", "weights", *(["scales"] if self.fp8 else [])]
            made = {
                name: self._made[name] if name in self._made else self(name, 0) for name in names
            }
            arrays: dict[str, Any] = {"scales": None}
            return Rows(**arrays | {name: convert(array) for name, array in made.items()})

        values, offsets, counts, weights, scales = memory.spans
        like, rows, experts, over = self.like, handle.rows, counts[1] // 4, _arrays.over
        return Rows(
            values=over(like, memory, values, (rows, self.hidden), self._value_type()),
            offsets=over(like, memory, offsets, (experts + 1,), _INDEX),
            counts=over(like, memory, counts, (experts,), _INDEX),
            weights=over(like, memory, weights, (rows,), "float32"),
            scales=over(like, memory, scales, (rows, self._blocks()), "float32")
            if self.fp8
            else None,
        )

    def _value_type(self) -> str | None:
        if not self.fp8:
            return None
        if self.is_fnuz:
            return "float8_e4m3fnuz"
        return "float8_e4m3fn" if _arrays.is_tensor(self.like) else "uint8"

    def _blocks(self) -> int:
        """The scales of a row."""
        return -(-self.hidden // 128)


class _Half:
    """A call that has been sent, and can be received once."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        # Never released, so that only one thread can ever take it.
        self._received = threading.Lock()

    def test(self) -> bool:
        """Whether the other ranks' part has arrived, so that `receive` will not wait.

        It does not wait itself, and raises the first cause if the exchange has failed. On a GPU it
        is always true, though in throughput mode `receive` still waits for the peers there.
        """
        return self._received.locked() or self._exchange._native.test()

    def _claim(self, call: str) -> None:
        """Refuses a second `receive`, which would take the rows or results of a later call."""
        if not self._received.acquire(blocking=False):
            problem = f"`receive` was called twice; call `send_{call}` again before each"
            self._exchange._native.reject(call, problem)


class Dispatching(_Half, Generic[_Array]):
    """What `Exchange.send_dispatch` returns. If it is not received, the next call fails."""

    def __init__(self, exchange: Exchange, new: _NewRows[_Array], weights: object) -> None:
        super().__init__(exchange)
        self._new, self._weights = new, weights

    def receive(self) -> tuple[Rows[_Array], Handle]:
        """Waits for the other ranks' tokens, and returns what `Exchange.dispatch` does."""
        self._claim("dispatch")
        # The call fills a copy, so that this object does not keep the rows alive.
        new, weights = replace(self._new), self._weights
        memory, handle = self._exchange._native.receive_dispatch(new.like, new, new.stream)
        return _without_gradient(new.rows(memory, handle), (new.like, weights), (weights,)), handle


class Combining(_Half, Generic[_Array]):
    """What `Exchange.send_combine` returns. If it is not received, the next call fails."""

    def __init__(
        self,
        exchange: Exchange,
        handle: Handle,
        results: _Array,
        stream: object,
        convert: Callable[[Any], Any],
    ) -> None:
        super().__init__(exchange)
        self._handle, self._results, self._stream, self._convert = handle, results, stream, convert

    def receive(self, *, out: _Array | None = None) -> _Array:
        """Waits for the other ranks' results, and returns what `Exchange.combine` does."""
        self._claim("combine")
        with self._exchange._checking("combine"):
            output = self._exchange._output(self._results, self._handle, out, self._stream)
        self._exchange._native.receive_combine(output, self._stream)
        output = self._convert(output) if out is None else out
        return _arrays.forbid_backward(output, _NO_GRADIENT, self._results)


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
    halves_bytes: int
    """What calls in halves add in throughput mode: copies of their arguments and outcomes."""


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
    device: object = None,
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
        "device": device,
    }
    return Footprint(*_tenon.footprint(group, settings))


def _placeholder(array: _Array, stream: object) -> _Array:
    """An empty array of the same kind and type, which requires a gradient if `array` does.

    A second half needs to know no more than that, and so does not keep the first's arrays alive.
    """
    empty: _Array = _arrays.new(array, (0,), stream=stream)
    return _arrays.forbid_backward(empty, _NO_GRADIENT, array)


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
