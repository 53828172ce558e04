"""Makes arrays of the same kind as the caller's.

That is PyTorch's for a tensor, and NumPy's for anything else in the host's memory. For anything
else on a GPU it is a `GpuArray`, which the caller's library imports once the call has been queued.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

from tenon import InvalidArgumentError, _gpu, _tenon

Array = TypeVar("Array")

_ALIASES = {
    # Rust's names.
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    # NumPy's other names.
    "bool_": "bool",
    "float128": "longdouble",
    "complex256": "clongdouble",
}


class _Memory(ctypes.c_ubyte * (sys.maxsize // 2)):  # type: ignore[misc]
    """Memory from some address on, which keeps its owner alive. Only slices of it are given out.

    The stable ABI of Python 3.10 has no buffer protocol, and a ctypes type for every length would
    cost more than a small dispatch.
    """

    owner: object


def type_name(dtype: object) -> str:
    """The name that NumPy and PyTorch share for a type, given a name or either one's type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return _ALIASES.get(name, name)


def is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_gpu(array: Any) -> bool:  # noqa: ANN401
    return bool(array.is_cuda) if is_tensor(array) else _gpu.has_gpu_protocol(array)


def check_no_stream(name: str, stream: object) -> None:
    """For a call whose first array, `name`, is in the host's memory."""
    if stream is not None:
        raise InvalidArgumentError(
            f"`stream` is for arrays on a GPU, but `{name}` is in the host's memory"
        )


def check_shape(name: str, array: object, **sizes: int | None) -> tuple[int, ...]:
    """Returns the shape of the argument `name`, which must have these `sizes`. None is any size."""
    shape = getattr(array, "shape", None)
    if shape is None and (shape := _tenon.foreign_shape(array)) is None:
        raise InvalidArgumentError(
            f"`{name}` must be an array or a tensor, not {type(array).__name__}"
        )
    shape = tuple(shape)
    if len(shape) == len(sizes):
        for size, found in zip(sizes.values(), shape, strict=False):
            if size is not None and size != found:
                break
        else:
            return shape
    wanted = ", ".join(key if size is None else f"{key}={size}" for key, size in sizes.items())
    raise InvalidArgumentError(f"`{name}` has shape {shape}, but must have shape ({wanted})")


def new(
    like: Any,  # noqa: ANN401
    shape: tuple[int, ...],
    dtype: str | None = None,
    *,
    zeros: bool = False,
    stream: object = None,
) -> Any:  # noqa: ANN401
    """A new array for a call on `like` and `stream`, by default with the type of `like`."""
    if is_tensor(like):
        library, options = _kind(like, dtype)
        options["device"] = like.device if like.is_cuda else "cpu"
    elif _gpu.has_gpu_protocol(like):
        return _tenon.gpu_array(like, shape, dtype, zeros, stream)
    else:
        library, options = _kind(like, dtype)
    return (library.zeros if zeros else library.empty)(shape, **options)


def converter(like: object) -> Callable[[Any], Any]:
    """What turns an array from `new` into one of the library of `like`, once it has been filled."""
    if is_tensor(like) or not _gpu.has_gpu_protocol(like) or not (take := _gpu.importer(like)):
        return _unchanged

    def convert(array: _tenon.GpuArray) -> object:
        try:
            return take(array)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # The library lacks the type, as many lack bfloat16.
            return array

    return convert


def _unchanged(array: Array) -> Array:
    return array


def over(
    like: Array, owner: object, span: tuple[int, int], shape: tuple[int, ...], dtype: str | None
) -> Array:
    """An array over the address and bytes of `span`, which last as long as `owner` does."""
    if math.prod(shape) == 0:
        return cast(Array, new(like, shape, dtype))
    library, options = _kind(like, dtype)
    array = library.frombuffer(_bytes(owner, span), **options)
    # Autograd would not let a custom function's output be changed in place if it were a view.
    return cast(Array, array.resize_(shape) if is_tensor(like) else array.reshape(shape))


def flat(is_torch: bool, dtype: str, owner: object, span: tuple[int, int]) -> object:
    """Like `over`, for `Window.view`: a tensor if `is_torch`, and otherwise a NumPy array."""
    if is_torch:
        torch = sys.modules["torch"]
        # `frombuffer` refuses an empty buffer.
        if span[1] == 0:
            return torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
        return torch.frombuffer(_bytes(owner, span), dtype=getattr(torch, dtype))
    try:
        return importlib.import_module("numpy").frombuffer(_bytes(owner, span), dtype)
    except (ImportError, TypeError) as error:
        raise InvalidArgumentError(
            f"NumPy cannot view a window of {dtype} ({error}); "
            "use `read`, or give the window a PyTorch `dtype` to get a tensor"
        ) from None


def is_tracked(*arrays: object) -> bool:
    """Whether autograd is recording, and owes any of `arrays` a gradient."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(getattr(array, "requires_grad", False) for array in arrays)


def forbid_backward(result: Array, message: str, *inputs: object) -> Array:
    """`result`, such that a backward pass raises `message` if it owes `inputs` a gradient.

    Otherwise autograd would take the result for a constant, and leave out that part in silence.
    The mark goes on another tensor of the same memory, since the caller may reuse its `out`.
    """
    if is_tracked(*inputs) and is_tensor(result):
        attach = importlib.import_module("tenon._autograd").attach
        return cast(Array, attach(cast(Any, result).detach(), message, *inputs))
    return result


def _bytes(owner: object, span: tuple[int, int]) -> memoryview:
    """The memory at the address and of the length in `span`. It keeps `owner` alive."""
    memory = _Memory.from_address(span[0])
    memory.owner = owner
    return memoryview(memory)[: span[1]]


def _kind(like: object, dtype: str | None) -> tuple[ModuleType, dict[str, Any]]:
    """The library of `like`, and the keyword that asks it for `dtype`, or else for its own."""
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch, {"dtype": getattr(torch, dtype) if dtype else cast(Any, like).dtype}
    numpy = importlib.import_module("numpy")
    if not dtype and not hasattr(like, "__array__") and hasattr(like, "__dlpack__"):
        like = numpy.from_dlpack(like)
    return numpy, {"dtype": dtype or numpy.asarray(like).dtype}
