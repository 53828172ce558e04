"""The forms that the weights of `tenon.gemm` and `tenon.moe` can take, besides a plain array."""

# ruff: noqa: ANN401 (an array is NumPy's or PyTorch's, and neither need be installed)

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from tenon import InvalidArgumentError, _arrays, _tenon
from tenon._arrays import check_shape

_FP8_BLOCK, _MXFP4_BLOCK, _INT4_GROUP = 128, 32, 32


class Stored(NamedTuple):
    """Weights as the native module takes them."""

    format: str
    """"plain", "transposed", "packed", or a quantised format."""
    shape: tuple[int, ...]
    values: Any
    scales: Any = None
    zero_points: Any = None
    group_size: int = 0


def stored(name: str, weights: Any) -> Stored:
    """Describes the argument `name`, which is (groups, n, k) in any form."""
    if isinstance(weights, _Constant):
        return weights._stored
    shape = check_shape(name, weights, groups=None, n=None, k=None)
    return Stored("transposed" if _is_transposed(weights) else "plain", shape, weights)


def row_type(weights: object, like: object) -> str:
    """The type of the rows that `weights` multiply.

    Quantised weights take any, so they get the usual one for the library of `like`.
    """
    if isinstance(weights, QuantisedWeights):
        return "bfloat16" if _arrays.is_tensor(like) or _arrays.is_on_gpu(like) else "float32"
    if not hasattr(weights, "dtype") and _arrays.is_on_gpu(weights):
        weights = _arrays.new(weights, (0,))
    return _arrays.type_name(getattr(weights, "dtype", "float32"))


class _Constant:
    """Weights that autograd does not train."""

    _stored: Stored
    # An array of the library that the weights came from.
    _like: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """(groups, n, k)"""
        return self._stored.shape

    def dequantise(self, dtype: object = "float32") -> Any:
        """The weights as a new array of (groups, n, k), in float32, float16 or bfloat16."""
        out = _arrays.new(self._like, self.shape, _float_name(self._like, dtype))
        _tenon.dequantise(self._stored, None, out)
        return out


class PackedWeights(_Constant):
    """A copy of weights, aligned and in the order in which this processor's kernel reads them."""

    def __init__(self, weights: object, dtype: object = None) -> None:
        """Quantised weights stay quantised, and are packed for rows of one `dtype`.

        That is bfloat16 by default, or float32 for NumPy, which has no bfloat16.
        """
        source = stored("weights", weights)
        like = weights._like if isinstance(weights, _Constant) else weights
        if dtype is None and isinstance(weights, QuantisedWeights):
            dtype = row_type(weights, like)
        native = _tenon.PackedWeights(source, None if dtype is None else _arrays.type_name(dtype))
        self._stored = Stored("packed", source.shape, native)
        self._like = _arrays.new(like, (0,), "uint8") if _arrays.is_tensor(like) else None

    @property
    def dtype(self) -> str:
        """The name of the type of the rows that they multiply."""
        return str(self._stored.values.dtype)

    def __deepcopy__(self, _: object) -> PackedWeights:
        """Packed weights never change, so a copy of a model may share them."""
        return self


class QuantisedWeights(_Constant):
    """Weights of (groups, n, k) in 8 or 4 bits, which multiply rows of any floating-point type.

    `fp8`, `int8`, `int4` and `mxfp4` view a checkpoint's arrays with no copy. The methods that
    start with `from_` rearrange its int4 arrays. Every array has the experts along its first axis.
    Scales are float32, float16 or bfloat16, except in MXFP4.
    """

    def __init__(self, _stored: Stored) -> None:
        """Use one of the class methods, or `quantise`."""
        if not isinstance(_stored, Stored):
            raise InvalidArgumentError(
                "make QuantisedWeights with one of its class methods, or with tenon.gemm.quantise"
            )
        _tenon.check_weights(_stored)
        self._stored, self._like = _stored, _stored.values

    @property
    def format(self) -> str:
        """One of "fp8", "int8", "int4" and "mxfp4": the method that takes the arrays below."""
        return self._stored.format

    @property
    def values(self) -> Any:
        return self._stored.values

    @property
    def scales(self) -> Any:
        return self._stored.scales

    @property
    def zero_points(self) -> Any:
        """None, except in int4 with zero points."""
        return self._stored.zero_points

    def __repr__(self) -> str:
        return f"QuantisedWeights({self.format}, shape={self.shape})"

    @classmethod
    def fp8(cls, values: object, scales: object) -> QuantisedWeights:
        """`values` are float8_e4m3fn, or its bytes. Each block of 128 by 128 has a scale.

        On AMD's gfx942 they may also be float8_e4m3fnuz.
        """
        groups, n, k = shape = check_shape("values", values, groups=None, n=None, k=None)
        blocks = {"row_blocks": _ceil(n, _FP8_BLOCK), "column_blocks": _ceil(k, _FP8_BLOCK)}
        check_shape("scales", scales, groups=groups, **blocks)
        return cls(Stored("fp8", shape, values, scales))

    @classmethod
    def int8(cls, values: object, scales: object) -> QuantisedWeights:
        """`values` are int8, and `scales` is (groups, n) or (groups, n, 1)."""
        groups, n, _ = shape = check_shape("values", values, groups=None, n=None, k=None)
        column = {"columns": 1} if getattr(scales, "ndim", 2) == 3 else {}
        check_shape("scales", scales, groups=groups, n=n, **column)
        return cls(Stored("int8", shape, values, scales))

    @classmethod
    def int4(
        cls, values: object, scales: object, zero_points: object = None, *, k: int | None = None
    ) -> QuantisedWeights:
        """`values` are uint8, each with two weights, the first in its low half. Give `k` if odd.

        `scales` is (groups, n, k / group_size), and so is `zero_points`, in uint8. A weight is
        `(value - zero_point) * scale`, and without zero points each is 8.
        """
        groups, n, k = shape = _nibbles_shape(values, k)
        *_, per_row = check_shape("scales", scales, groups=groups, n=n, per_row=None)
        if zero_points is not None:
            check_shape("zero_points", zero_points, groups=groups, n=n, per_row=per_row)
        group_size = _group_size("scales", k, per_row)
        return cls(Stored("int4", shape, values, scales, zero_points, group_size))

    @classmethod
    def mxfp4(cls, values: object, scales: object, *, k: int | None = None) -> QuantisedWeights:
        """`values` are bytes of (groups, n, k / 2), or gpt-oss's blocks of (groups, n, k / 32, 16).

        `scales` has a byte for each 32 weights of a row. Give `k` if it is odd.
        """
        if getattr(values, "ndim", 3) == 4:
            sizes = {"groups": None, "n": None, "blocks": None, "bytes": _MXFP4_BLOCK // 2}
            groups, n, blocks, _ = check_shape("values", values, **sizes)
            shape: tuple[int, ...] = (groups, n, blocks * _MXFP4_BLOCK)
            if k not in (None, shape[2]):
                raise InvalidArgumentError(f"`k` is {k}, but a row of `values` holds {shape[2]}")
        else:
            shape = _nibbles_shape(values, k)
        blocks = _ceil(shape[2], _MXFP4_BLOCK)
        check_shape("scales", scales, groups=shape[0], n=shape[1], blocks=blocks)
        return cls(Stored("mxfp4", shape, values, scales))

    @classmethod
    def from_gptq(
        cls,
        qweight: object,
        scales: object,
        qzeros: object,
        g_idx: object = None,
        *,
        v2: bool = False,
    ) -> QuantisedWeights:
        """Reads 4-bit GPTQ. `v2` is for the checkpoint format "gptq_v2", whose zero points are not
        stored less one."""
        groups, words, n = check_shape("qweight", qweight, groups=None, words=None, n=None)
        _, per_row, _ = check_shape("scales", scales, groups=groups, per_row=None, n=n)
        check_shape("qzeros", qzeros, groups=groups, per_row=per_row, words=_ceil(n, 8))
        shape, group_size = (groups, n, 8 * words), _group_size("scales", 8 * words, per_row)
        _refuse_reordering("g_idx", g_idx, shape, group_size)
        return _read("gptq-v2" if v2 else "gptq", qweight, scales, qzeros, shape, group_size)

    @classmethod
    def from_awq(cls, qweight: object, scales: object, qzeros: object) -> QuantisedWeights:
        """Reads 4-bit AWQ, in the version that it calls "gemm"."""
        groups, k, words = check_shape("qweight", qweight, groups=None, k=None, words=None)
        _, per_row, n = check_shape("scales", scales, groups=groups, per_row=None, n=8 * words)
        check_shape("qzeros", qzeros, groups=groups, per_row=per_row, words=words)
        group_size = _group_size("scales", k, per_row)
        return _read("awq", qweight, scales, qzeros, (groups, n, k), group_size)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: object,
        weight_scale: object,
        weight_zero_point: object = None,
        weight_g_idx: object = None,
    ) -> QuantisedWeights:
        """Reads compressed-tensors' "pack-quantized" format, with 4 bits."""
        values, scales, zero_points = weight_packed, weight_scale, weight_zero_point
        groups, n, words = check_shape("weight_packed", values, groups=None, n=None, words=None)
        *_, per_row = check_shape("weight_scale", scales, groups=groups, n=n, per_row=None)
        if zero_points is not None:
            sizes = {"groups": groups, "words": _ceil(n, 8), "per_row": per_row}
            check_shape("weight_zero_point", zero_points, **sizes)
        shape, group_size = (groups, n, 8 * words), _group_size("weight_scale", 8 * words, per_row)
        _refuse_reordering("weight_g_idx", weight_g_idx, shape, group_size)
        return _read("compressed-tensors", values, scales, zero_points, shape, group_size)


def quantise(
    weights: object, format: str, *, group_size: int | None = None, zero_points: bool | None = None
) -> QuantisedWeights:
    """Rounds `weights`, which are (groups, n, k), to "fp8", "int8", "int4" or "mxfp4".

    int4 has a scale for each `group_size` weights of a row: k, or a power of two from 8 that
    divides k. By default that is 32, and each group also has a zero point.
    """
    if format != "int4" and (group_size, zero_points) != (None, None):
        raise InvalidArgumentError(f"`group_size` and `zero_points` are for int4, not {format!r}")
    source = stored("weights", weights)
    group_size = _INT4_GROUP if group_size is None else group_size
    memory = _tenon.quantise(source, format, group_size, zero_points is None or zero_points)
    like = weights._like if isinstance(weights, _Constant) else weights
    return _over(like, memory, format, source.shape, group_size)


def _read(
    layout: str,
    values: object,
    scales: object,
    zero_points: object,
    shape: tuple[int, ...],
    group_size: int,
) -> QuantisedWeights:
    memory = _tenon.read_int4(layout, values, scales, zero_points, group_size, shape)
    return _over(values, memory, "int4", shape, group_size)


def _over(
    like: Any, memory: _tenon.QuantisedMemory, format: str, shape: tuple[int, ...], group_size: int
) -> QuantisedWeights:
    """Weights whose arrays lie in `memory`, and are of the library of `like`."""
    groups, n, k = shape
    is_tensor = _arrays.is_tensor(like)
    value_type, columns = "uint8", _ceil(k, 2)
    if format == "fp8":
        value_type, columns = "float8_e4m3fn" if is_tensor else "uint8", k
        scales_shape: tuple[int, ...] = (groups, _ceil(n, _FP8_BLOCK), _ceil(k, _FP8_BLOCK))
    elif format == "int8":
        value_type, columns, scales_shape = "int8", k, (groups, n)
    else:
        scales_shape = (
            groups,
            n,
            _ceil(k, max(group_size, 1) if format == "int4" else _MXFP4_BLOCK),
        )

    def array(part: int, shape: tuple[int, ...], dtype: str) -> Any:
        return _arrays.over(like, memory, memory.spans[part], shape, dtype)

    if memory.scale_type == "bfloat16" and not is_tensor:
        # NumPy has no bfloat16, which is the upper half of a float32.
        scales = (array(1, scales_shape, "uint16").astype("uint32") << 16).view("float32")
    else:
        scales = array(1, scales_shape, memory.scale_type)
    values = array(0, (groups, n, columns), value_type)
    zero_points = array(2, scales_shape, "uint8") if len(memory.spans) == 3 else None
    return QuantisedWeights(Stored(format, shape, values, scales, zero_points, group_size))


def _is_transposed(weights: Any) -> bool:
    """Whether `weights` is not contiguous, and would be with its last two axes swapped."""
    if _arrays.is_tensor(weights):
        is_strided = weights.layout is sys.modules["torch"].strided
        return is_strided and not weights.is_contiguous() and bool(weights.mT.is_contiguous())
    if not hasattr(weights, "flags"):
        return False
    return not weights.flags.c_contiguous and bool(weights.swapaxes(1, 2).flags.c_contiguous)


def _float_name(like: object, dtype: object) -> str:
    """The name of the argument `dtype`, which must be a type that the library of `like` has."""
    names = ["float32", "float16", *(["bfloat16"] if _arrays.is_tensor(like) else [])]
    if (name := _arrays.type_name(dtype)) not in names:
        raise InvalidArgumentError(f"`dtype` is {name}, but must be one of {', '.join(names)}")
    return name


def _nibbles_shape(values: object, k: int | None) -> tuple[int, ...]:
    """(groups, n, k), for `values` that hold two weights in each byte."""
    groups, n, width = check_shape("values", values, groups=None, n=None, bytes=None)
    if k not in (None, 2 * width, max(2 * width - 1, 0)):
        raise InvalidArgumentError(f"`k` is {k!r}, but a row of `values` has {width} bytes")
    return groups, n, 2 * width if k is None else int(k)


def _group_size(name: str, k: int, per_row: int) -> int:
    """The weights that share a scale, if the argument `name` has `per_row` for a row of `k`."""
    if k == per_row == 0:
        return _INT4_GROUP
    if per_row == 0 or k % per_row:
        raise InvalidArgumentError(
            f"`{name}` has {per_row} for each row, which gives no group size that divides k = {k}"
        )
    return k // per_row


def _refuse_reordering(name: str, g_idx: Any, shape: tuple[int, ...], group_size: int) -> None:
    """`g_idx` has the group of each weight of a row, and Tenon's groups are runs of neighbours."""
    if g_idx is None:
        return
    check_shape(name, g_idx, groups=shape[0], k=shape[2])
    in_order = [column // group_size for column in range(shape[2])]
    if any(row.tolist() != in_order for row in g_idx):
        raise InvalidArgumentError(
            f"`{name}` reorders the columns, which Tenon does not support; use a checkpoint that "
            "was made without activation ordering (desc_act or actorder), or with static groups"
        )


def _ceil(count: int, block: int) -> int:
    return -(-count // block)
