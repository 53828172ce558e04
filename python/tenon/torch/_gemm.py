"""The gradient of `tenon.gemm.grouped`.

Both products are Tenon's own, since PyTorch's bfloat16 matmul is very slow on many processors.
"""

# ruff: noqa: ANN401 (autograd's contexts take any attribute)

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tenon import _arrays, _tenon, _weights, gemm

_NO_SECOND = "tenon.gemm.grouped has no second derivative; use PyTorch's own matmul for that"


def record(
    y: object, x: object, weights: object, offsets: list[int] | None, counts: list[int] | None
) -> Tensor | None:
    """Puts the product `y` into autograd's graph. Returns None if an operand is not PyTorch's.

    The result is another tensor of the same memory, since the caller may reuse its `out`.
    """
    is_known = isinstance(weights, Tensor | gemm.PackedWeights | gemm.QuantisedWeights)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and is_known):
        return None
    if offsets is None:
        offsets = [group * x.shape[1] for group in range(x.shape[0] + 1)]
    if counts is None:
        counts = [end - start for start, end in pairwise(offsets)]
    return _grouped(y.detach(), x, weights, offsets, counts)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weights: object, offsets: list[int], counts: list[int]
    ) -> Tensor:
        is_plain = isinstance(weights, Tensor)
        # Each gradient needs only the other operand. The shape of `x` is kept in any case.
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weights if is_plain else None)
        ctx.constant = None if is_plain else weights
        ctx.x_shape, ctx.dtype, ctx.offsets, ctx.counts = x.shape, x.dtype, offsets, counts
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, plain = ctx.saved_tensors
        weights = ctx.constant if plain is None else plain
        spans = [slice(at, at + count) for at, count in zip(ctx.offsets, ctx.counts, strict=False)]
        dx = dw = None
        with torch.no_grad():
            dy = grad.to(ctx.dtype).flatten(0, -2).contiguous()
            if ctx.needs_input_grad[1] and plain is not None:
                dx = gemm.grouped(dy, plain.mT, offsets=ctx.offsets, counts=ctx.counts)
            elif ctx.needs_input_grad[1]:
                dx = _through_constant(dy, _weights.stored("weights", weights), spans)
            # The gradient is laid out as the weights are, so that autograd need not copy it.
            if ctx.needs_input_grad[2] and plain.is_contiguous():
                dw = _outer_sums(dy, x.flatten(0, -2), spans)
            elif ctx.needs_input_grad[2]:
                dw = _outer_sums(x.flatten(0, -2), dy, spans).mT
        if dx is not None:
            dx = _arrays.forbid_backward(dx.view(ctx.x_shape), _NO_SECOND, grad, plain)
        return None, dx, _arrays.forbid_backward(dw, _NO_SECOND, grad, x), None, None


_grouped: Callable[..., Tensor] = _Grouped.apply


def _through_constant(dy: Tensor, weights: _weights.Stored, spans: list[slice]) -> Tensor:
    """`dy[g] @ weights[g]`. The kernels cannot read these weights transposed, so each group's
    matrix is widened in turn."""
    _, n, k = weights.shape
    dx, matrix = dy.new_zeros(len(dy), k), dy.new_empty(1, n, k)
    for group, span in enumerate(spans):
        if rows := span.stop - span.start:
            _tenon.dequantise(weights, group, matrix)
            gemm.grouped(dy[span], matrix.mT, offsets=[0, rows], out=dx[span])
    return dx


def _outer_sums(left: Tensor, right: Tensor, spans: list[slice]) -> Tensor:
    """`left[g].T @ right[g]` for each group."""
    sums = left.new_empty(len(spans), left.shape[1], right.shape[1])
    for out, span in zip(sums, spans, strict=True):
        columns = left[span].T.contiguous()
        gemm.grouped(columns, right[None, span].mT, offsets=[0, len(columns)], out=out)
    return sums
