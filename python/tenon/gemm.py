"""Grouped matrix multiplication: `y[g] = x[g] @ weights[g].T` for each group, summed in float32."""

from __future__ import annotations

from typing import TypeVar

from tenon import InvalidArgumentError, _arrays, _tenon
from tenon._arrays import check_shape

__all__ = ["PackedWeights", "grouped"]

_Array = TypeVar("_Array")

_NO_GRADIENT = "tenon.gemm.grouped has no gradient; to train the experts, use PyTorch's own matmul"


class PackedWeights:
    """A copy of weights, aligned and in the order in which this processor's kernel reads them."""

    def __init__(self, weights: object) -> None:
        self._shape = check_shape("weights", weights, groups=None, n=None, k=None)
        self._native = _tenon.PackedWeights(weights, self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """(groups, n, k)"""
        return self._shape


def grouped(
    x: _Array,
    weights: object,
    *,
    offsets: object = None,
    counts: object = None,
    out: _Array | None = None,
) -> _Array:
    """Multiplies each group of rows of `x` by the transpose of that group's weights.

    `weights` is (groups, n, k) or a `PackedWeights`, and has the type of `x`: float32, float16 or
    bfloat16. `out` may have any of the three.

    With `offsets`, `x` is (rows, k), and group g starts at row `offsets[g]`. It ends at the next
    offset, or after `counts[g]` rows. With `counts` alone, `x` is (groups, slab_rows, k), and group
    g is the first `counts[g]` rows of its slab. Rows in no group are left as they are in `out`, and
    are zeros in a new result.

    It has no gradient, so a backward pass through the result raises `InvalidArgumentError`.
    """
    groups, n, k = shape = check_shape("weights", weights, groups=None, n=None, k=None)
    offsets, counts = _listed(offsets), _listed(counts)
    if offsets is not None:
        lead = {"rows": check_shape("x", x, rows=None, k=k)[0]}
    elif counts is not None:
        slab_rows = check_shape("x", x, groups=groups, slab_rows=None, k=k)[1]
        lead = {"groups": groups, "slab_rows": slab_rows}
    else:
        raise InvalidArgumentError("give `offsets`, `counts` or both, to place the groups")
    if out is None:
        gapless = counts is None and isinstance(offsets, list) and offsets[:1] == [0]
        out = _arrays.new(x, (*lead.values(), n), zeros=not gapless)
    check_shape("out", out, **lead, n=n)
    if isinstance(weights, PackedWeights):
        weights = weights._native
    _tenon.grouped(x, weights, shape, offsets, counts, lead.get("slab_rows", 0), out)
    return _arrays.forbid_backward(out, _NO_GRADIENT, x, weights)


def _listed(numbers: object) -> object:
    return numbers.tolist() if hasattr(numbers, "tolist") else numbers
