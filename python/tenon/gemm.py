"""Grouped matrix multiplication: `y[g] = x[g] @ weights[g].T` for each group, summed in float32."""

from __future__ import annotations

import importlib
from itertools import islice
from typing import Any, TypeVar, cast

from tenon import InvalidArgumentError, _arrays, _tenon, _weights
from tenon._arrays import check_shape
from tenon._tenon import check_gemms as check
from tenon._weights import PackedWeights, QuantisedWeights, quantise

__all__ = ["PackedWeights", "QuantisedWeights", "check", "grouped", "quantise"]

_Array = TypeVar("_Array")

_NO_GRADIENT = (
    "tenon.gemm.grouped has no gradient with FP8 rows or NumPy operands, nor for `out` or the "
    "scales of quantised weights; pass plain tensors, or detach what is not to be trained"
)
_NO_GPU_GRADIENT = "tenon.gemm.grouped has no gradient on a GPU; use PyTorch's own matmul to train"


def grouped(
    x: _Array,
    weights: object,
    *,
    offsets: object = None,
    counts: object = None,
    scales: object = None,
    out: _Array | None = None,
    stream: object = None,
    multiprocessors: int | None = None,
) -> _Array:
    """Multiplies each group of rows of `x` by the transpose of that group's weights.

    `weights` is (groups, n, k), and has the type of `x`: float32, float16 or bfloat16. It is
    contiguous, or a contiguous array with its last two axes swapped, or else a `PackedWeights` or
    `QuantisedWeights`. `out` may have any of the three types.

    With `offsets`, `x` is (rows, k), and group g starts at row `offsets[g]`. It ends at the next
    offset, or after `counts[g]` rows. With `counts` alone, `x` is (groups, slab_rows, k), and group
    g is the first `counts[g]` rows of its slab. Rows in no group are left as they are in `out`, and
    are zeros in a new result.

    With `scales`, the rows are in FP8, as a dispatch gives them. A new result then has the type of
    the weights. If they are quantised it is bfloat16, or float32 in NumPy.

    Autograd gives gradients for `x` and for plain `weights`, unless the rows are in FP8.

    On a GPU the call is queued on the stream of `x`, or on `stream`, and takes at most so many
    `multiprocessors`. Offsets and counts that lie there too are read when the GPU comes to them,
    and wrong ones are raised by `check` or a later call. `out` has the rows' type, and there is no
    gradient.
    """
    stored = _weights.stored("weights", weights)
    groups, n, k = stored.shape
    is_on_gpu = _arrays.is_on_gpu(x)
    has_sizes_on_gpu = is_on_gpu and (_arrays.is_on_gpu(offsets) or _arrays.is_on_gpu(counts))
    if not has_sizes_on_gpu:
        offsets, counts = _listed(offsets), _listed(counts)
    if offsets is not None:
        lead = {"rows": check_shape("x", x, rows=None, k=k)[0]}
    elif counts is not None:
        slab_rows = check_shape("x", x, groups=groups, slab_rows=None, k=k)[1]
        lead = {"groups": groups, "slab_rows": slab_rows}
    else:
        raise InvalidArgumentError("give `offsets`, `counts` or both, to place the groups")
    if scales is not None:
        check_shape("scales", scales, **lead, blocks=-(-k // 128))
    if is_new := out is None:
        gapless = counts is None and isinstance(offsets, list) and offsets[:1] == [0]
        dtype = None if scales is None else _weights.row_type(weights, x)
        out = _arrays.new(x, (*lead.values(), n), dtype, zeros=not gapless, stream=stream)
    check_shape("out", out, **lead, n=n)
    out, slab_rows = cast(_Array, out), lead.get("slab_rows", 0)
    if is_on_gpu:
        layout = offsets, counts, has_sizes_on_gpu, slab_rows
        _tenon.gpu_grouped(x, scales, stored, layout, out, (stream, multiprocessors))
        out = _arrays.converter(x)(out) if is_new else out
        return _arrays.forbid_backward(out, _NO_GPU_GRADIENT, x, weights, scales, stored.scales)
    _arrays.check_no_stream("x", stream)
    _tenon.grouped(x, scales, stored, offsets, counts, slab_rows, out)

    result, constants = out, [out, stored.scales]
    if _arrays.is_tracked(x, weights):
        record = importlib.import_module("tenon.torch._gemm").record
        if scales is None and (recorded := record(out, x, weights, offsets, counts)) is not None:
            result = cast(_Array, recorded)
        else:
            constants += [x, weights]
    return _arrays.forbid_backward(result, _NO_GRADIENT, scales, *constants)


def _listed(numbers: Any) -> object:  # noqa: ANN401
    """`numbers` as a list, which a backward pass can read again whatever the caller does next."""
    if hasattr(numbers, "tolist"):
        return numbers.tolist()
    # The limit makes an endless iterator an error, since no weights have so many groups.
    return list(islice(numbers, 2**20)) if hasattr(numbers, "__iter__") else numbers
