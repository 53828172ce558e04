"""`tenon.moe` in steps that autograd can see: gather, grouped GEMM, activation and weighted sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tenon import InvalidArgumentError, _tenon, gemm, moe
from tenon.ep import Exchange

from . import ep

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}


class Share(NamedTuple):
    """The experts that are here, among those that ids can name."""

    first: int
    experts: int
    last_id: int
    """An id above this, or below -1, is an error."""

    def local_ids(self, ids: Tensor) -> Tensor:
        """Numbers the experts that are here from 0, and gives every other id as -1."""
        local = torch.empty(ids.shape, dtype=torch.int32, device="cpu")
        _tenon.local_ids(ids.contiguous(), self, local)
        return local


@dataclass(frozen=True)
class Steps:
    """Experts like `tenon.moe.Experts`, with any function between their projections."""

    up: object
    down: object
    up_bias: Tensor | None
    down_bias: Tensor | None
    activate: Callable[[Tensor], Tensor]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes the rows after the down projection, and the expert of each."""

    def __call__(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, exchange: Exchange | None = None
    ) -> Tensor:
        """The graph has the same nodes whichever experts are picked, so that ranks keep in step."""
        if exchange is not None:
            rows, handle = ep.dispatch(exchange, tokens, ids, weights)
            with exchange._checking("forward"):
                # Padding is computed too. It is zeros, and its gradient is zero.
                results = self._results(rows.values, rows.offsets)
            return ep.combine(exchange, handle, results)

        experts = self.up.shape[0]  # type: ignore[attr-defined]
        sorted_ids, picks = (
            Share(0, experts, experts - 1).local_ids(ids).flatten().sort(stable=True)
        )
        # The picks of no expert come first, and are left out.
        starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device="cpu"))
        picks = picks[int(starts[0]) :]
        owners = picks // max(ids.shape[1], 1)
        results = self._results(tokens.index_select(0, owners), starts - starts[0])
        weighted = results * weights.float().flatten().index_select(0, picks)[:, None]
        return weighted.new_zeros(tokens.shape).index_add_(0, owners, weighted).to(tokens.dtype)

    def _results(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """The results for `rows`, which are ordered by expert."""
        experts = torch.repeat_interleave(offsets.diff().long())

        def project(rows: Tensor, weights: object, bias: Tensor | None) -> Tensor:
            product = gemm.grouped(rows, weights, offsets=offsets)
            if bias is None:
                return product
            # In float32, so that the bias's gradient is summed in that too.
            return (product + bias.float().index_select(0, experts)).to(rows.dtype)

        inner = self.activate(project(rows, self.up, self.up_bias))
        results = project(inner.to(rows.dtype).contiguous(), self.down, self.down_bias)
        return results if self.finish is None else self.finish(results, experts).to(rows.dtype)


def run(
    experts: moe.Experts, tokens: Tensor, ids: Tensor, weights: Tensor, exchange: Exchange | None
) -> Tensor:
    """What `experts` gives, with gradients."""
    up, down, *biases = experts._given
    up_bias, down_bias = (None if bias is None else torch.as_tensor(bias) for bias in biases)
    if exchange is None and not (isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        raise InvalidArgumentError("under autograd, `ids` and `weights` must be tensors too")
    steps = Steps(up, down, up_bias, down_bias, partial(activate, experts._gating))
    return steps(tokens, ids, weights, exchange)


def activate(gating: moe._Gating, projected: Tensor) -> Tensor:
    """What the fused layer computes between its projections, which it does in float32."""
    projected = projected.float()
    if gating.gate == "none":
        return ACTIVATIONS[gating.activation](projected)
    if gating.gate == "halves":
        gate, up = projected.tensor_split(2, dim=1)
    else:
        gate, up = projected[:, ::2], projected[:, 1::2]
    if gating.activation != "clamped-swiglu":
        return ACTIVATIONS[gating.activation](gate) * up
    gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    return gate * torch.sigmoid(gating.alpha * gate) * (up + 1)


def picked_weights(logits: Tensor, ids: Tensor, score: str, normalise: bool) -> Tensor:
    """The weights that `tenon.moe.route` gives to `ids`, before their scale."""
    logits = logits.float()
    # From logarithms, scores that are too small for float32 can still be normalised.
    logarithms = logits.log_softmax(1) if score == "softmax" else functional.logsigmoid(logits)
    picked = logarithms.gather(1, ids.long())
    return picked.softmax(1) if normalise else picked.exp()
