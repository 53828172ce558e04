from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal, NoReturn, Protocol, TypeAlias, final, overload

from typing_extensions import Buffer, Self

from . import Received
from ._weights import Stored

__all__ = [
    "Exchange",
    "GpuArray",
    "Group",
    "Handle",
    "PackedWeights",
    "QuantisedMemory",
    "Request",
    "RowsMemory",
    "StreamMark",
    "Window",
    "__version__",
    "balanced_placement",
    "check_experts",
    "check_gemms",
    "check_layers",
    "check_weights",
    "connect",
    "dequantise",
    "footprint",
    "foreign_shape",
    "gpu_array",
    "gpu_grouped",
    "grouped",
    "local_ids",
    "quantise",
    "read_int4",
    "route",
    "run_experts",
    "run_gpu_experts",
]
__version__: str

class _Tensor(Protocol):
    def data_ptr(self) -> int: ...

# NumPy's stubs show the buffer protocol only from Python 3.12 on.
class _Array(Protocol):
    @property
    def __array_interface__(self) -> object: ...

class _DLPack(Protocol):
    def __dlpack_device__(self) -> object: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...

_Buffer: TypeAlias = Buffer | _Array | _Tensor | _DLPack | _CudaArray
# A stream of PyTorch's or CuPy's, an object with `__cuda_stream__`, or a handle.
_Stream: TypeAlias = object
_Time: TypeAlias = float | timedelta | str

def connect(config: str = "", /, **settings: object) -> Group: ...
def _leave(raised: BaseException | None = None) -> None: ...

@final
class GpuArray:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: _Stream | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

def gpu_array(
    like: object, shape: tuple[int, ...], dtype: str | None, zeros: bool, stream: _Stream | None
) -> GpuArray: ...
def foreign_shape(array: object) -> list[int] | None: ...

@final
class StreamMark:
    def __new__(cls, device: int, stream: _Stream) -> StreamMark: ...
    def wait(self, stream: _Stream) -> None: ...

@final
class Request:
    def wait(self, timeout: _Time | None = None) -> Received | None: ...
    def test(self) -> bool: ...
    def withdraw(self) -> bool: ...
    def add_done_callback(self, fn: Callable[[Request], object], /) -> None: ...
    def _withdraw(self) -> None: ...

@final
class Group:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def members(self) -> list[int]: ...
    @property
    def timeout(self) -> float: ...
    @timeout.setter
    def timeout(self, timeout: _Time) -> None: ...
    @property
    def multiprocessors(self) -> int | None: ...
    @multiprocessors.setter
    def multiprocessors(self, cap: int | None) -> None: ...
    def check(self) -> None: ...
    def transport(self, peer: int) -> str | None: ...
    def failed_ranks(self) -> list[int]: ...
    @overload
    def all_reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def all_reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def all_reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        root: int = 0,
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def reduce(
        self,
        buffer: _Buffer,
        op: str = "sum",
        root: int = 0,
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def broadcast(
        self,
        buffer: _Buffer,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def broadcast(
        self,
        buffer: _Buffer,
        root: int = 0,
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def broadcast(
        self,
        buffer: _Buffer,
        root: int = 0,
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Request: ...
    @overload
    def barrier(self, *, async_op: bool) -> Request | None: ...
    @overload
    def all_gather(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def all_gather(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def all_gather(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def reduce_scatter(
        self,
        input: _Buffer,
        output: _Buffer,
        op: str = "sum",
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        input: _Buffer,
        output: _Buffer,
        op: str = "sum",
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def reduce_scatter(
        self,
        input: _Buffer,
        output: _Buffer,
        op: str = "sum",
        *,
        counts: Iterable[int] | None = None,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def gather(
        self,
        input: _Buffer,
        output: _Buffer | None,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def gather(
        self,
        input: _Buffer,
        output: _Buffer | None,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def gather(
        self,
        input: _Buffer,
        output: _Buffer | None,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def scatter(
        self,
        input: _Buffer | None,
        output: _Buffer,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def scatter(
        self,
        input: _Buffer | None,
        output: _Buffer,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def scatter(
        self,
        input: _Buffer | None,
        output: _Buffer,
        root: int = 0,
        *,
        counts: Iterable[int] | None = None,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def all_to_all(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        input_counts: Iterable[int] | None = None,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def all_to_all(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        input_counts: Iterable[int] | None = None,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def all_to_all(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        counts: Iterable[int] | None = None,
        input_counts: Iterable[int] | None = None,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def send(
        self,
        buffer: _Buffer,
        to: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> None: ...
    @overload
    def send(
        self,
        buffer: _Buffer,
        to: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def send(
        self,
        buffer: _Buffer,
        to: int,
        tag: int = 0,
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | None: ...
    @overload
    def recv(
        self,
        buffer: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> Received: ...
    @overload
    def recv(
        self,
        buffer: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def recv(
        self,
        buffer: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | Received: ...
    @overload
    def send_recv(
        self,
        input: _Buffer,
        to: int,
        output: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: _Stream | None = None,
    ) -> Received: ...
    @overload
    def send_recv(
        self,
        input: _Buffer,
        to: int,
        output: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: _Stream | None = None,
    ) -> Request: ...
    @overload
    def send_recv(
        self,
        input: _Buffer,
        to: int,
        output: _Buffer,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool,
        stream: _Stream | None = None,
    ) -> Request | Received: ...
    def recv_bytes(self, source: int | None = None, tag: int = 0) -> tuple[bytes, int]: ...
    def probe(self, source: int | None = None, tag: int = 0) -> Received | None: ...
    def broadcast_bytes(self, data: _Buffer | None, root: int = 0) -> bytes: ...
    def gather_bytes(self, data: _Buffer, root: int = 0) -> list[bytes]: ...
    def all_gather_bytes(self, data: _Buffer) -> list[bytes]: ...
    def split(self, colour: int, key: int, /) -> Group: ...
    def subgroup(self, ranks: Iterable[int]) -> Group | None: ...
    def named_subgroup(self, ranks: Iterable[int], name: str) -> Group: ...
    def duplicate(self) -> Group: ...
    def shrink(self) -> Group: ...
    def waiting(self) -> int: ...
    def grow(self, wait: _Time = 0) -> Group | None: ...
    @property
    def newcomers(self) -> list[int]: ...
    def merge(self, config: str = "", /, *, first: bool, **settings: object) -> Group: ...
    def window(self, len: int, signals: int, dtype: object) -> Window: ...
    def abort(self, reason: str) -> None: ...
    def _serve_pytorch(self) -> None: ...
    def _gpu(self) -> int | None: ...
    def _set_collective_timeout(self, timeout: _Time | None) -> None: ...
    def _calls(self) -> int: ...
    def _refuse(self, call: str, problem: str) -> Exception: ...
    def _reject(self, message: str) -> None: ...
    def _fail(self, message: str, ranks: list[int], timed_out: bool) -> None: ...
    def _try_all_reduce(self, buffer: object, op: str | None) -> bool: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...

@final
class Window:
    def put(self, to: int, offset: int, payload: _Buffer | range) -> None: ...
    def signal(self, to: int, signal: int, value: int) -> None: ...
    def put_signal(
        self, to: int, offset: int, payload: _Buffer | range, signal: int, value: int
    ) -> None: ...
    def wait(self, source: int, signal: int, value: int) -> int: ...
    def flush(self) -> None: ...
    def read(self, offset: int, into: _Buffer) -> None: ...
    def write(self, offset: int, elements: _Buffer) -> None: ...
    # A tensor or a NumPy array, as the window's `dtype` decides.
    def view(self) -> Any: ...  # noqa: ANN401
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...
    def __len__(self) -> int: ...

@final
class Handle:
    @property
    def tokens(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def tokens_received(self) -> int: ...

@final
class RowsMemory:
    @property
    def spans(self) -> list[tuple[int, int]]: ...

_Picks: TypeAlias = tuple[object, object, object]
_Allocate: TypeAlias = Callable[[str, int], object]
# Whether tokens travel in FP8, and whether that is the FNUZ variant.
_Fp8: TypeAlias = tuple[bool, bool]

@final
class Exchange:
    def __new__(cls, group: Group, settings: dict[str, object]) -> Self: ...
    @property
    def mode(self) -> str: ...
    @property
    def local_experts(self) -> list[int]: ...
    @property
    def prefers_fnuz(self) -> bool: ...
    multiprocessors: int | None
    @property
    def timeout(self) -> float: ...
    @timeout.setter
    def timeout(self, timeout: _Time) -> None: ...
    def test(self) -> bool: ...
    def check(self) -> None: ...
    def load(self) -> list[int]: ...
    def reset_load(self) -> None: ...
    def reject(self, call: str, problem: str) -> NoReturn: ...
    def dispatch(
        self, picks: _Picks, fp8: _Fp8, allocate: _Allocate, stream: _Stream | None
    ) -> tuple[RowsMemory | None, Handle]: ...
    def dispatch_again(
        self, handle: Handle, tokens: object, fp8: _Fp8, allocate: _Allocate, stream: _Stream | None
    ) -> RowsMemory | None: ...
    def combine(
        self, call: str, handle: Handle, input: object, out: object, stream: _Stream | None
    ) -> None: ...
    def send_dispatch(self, picks: _Picks, fp8: _Fp8, stream: _Stream | None) -> bool: ...
    def receive_dispatch(
        self, like: object, allocate: _Allocate, stream: _Stream | None
    ) -> tuple[RowsMemory | None, Handle]: ...
    def send_combine(self, handle: Handle, results: object, stream: _Stream | None) -> None: ...
    def receive_combine(self, out: object, stream: _Stream | None) -> None: ...

def footprint(group: Group, settings: dict[str, object]) -> list[int]: ...
def balanced_placement(load: Iterable[int], ranks: int, slots: int) -> list[list[int]]: ...

@final
class PackedWeights:
    def __new__(cls, weights: Stored, dtype: str | None) -> Self: ...
    @property
    def dtype(self) -> str: ...

@final
class QuantisedMemory:
    @property
    def spans(self) -> list[tuple[int, int]]: ...
    @property
    def scale_type(self) -> str: ...

def check_weights(weights: Stored) -> None: ...
def dequantise(weights: Stored, group: int | None, out: object) -> None: ...
def quantise(
    weights: Stored, format: str, group_size: int, zero_points: bool
) -> QuantisedMemory: ...
def read_int4(
    layout: str,
    values: object,
    scales: object,
    zero_points: object,
    group_size: int,
    shape: tuple[int, ...],
) -> QuantisedMemory: ...
def grouped(
    x: object,
    scales: object,
    weights: Stored,
    offsets: object,
    counts: object,
    slab_rows: int,
    out: object,
) -> None: ...

# The stream, and the cap on multiprocessors.
_Place: TypeAlias = tuple[_Stream | None, int | None]

def gpu_grouped(
    x: object,
    scales: object,
    weights: Stored,
    layout: tuple[object, object, bool, int],
    out: object,
    place: _Place,
) -> None: ...
def check_gemms() -> None: ...

_Parts: TypeAlias = tuple[Stored, Stored, object, object, tuple[str, str, float, float]]

def check_experts(experts: _Parts) -> None: ...
def run_experts(
    experts: _Parts,
    inputs: tuple[object, object, object],
    share: tuple[int, int, int] | None,
    out: object,
    exchange: Exchange | None,
    fp8: bool,
) -> None: ...
def run_gpu_experts(
    experts: _Parts,
    inputs: _Picks,
    out: object,
    exchange: Exchange | None,
    fp8: bool,
    place: _Place,
) -> None: ...
def check_layers() -> None: ...
def local_ids(ids: object, share: tuple[int, int, int], out: object) -> None: ...
def route(routing: dict[str, object], logits: object, ids: object, weights: object) -> None: ...
