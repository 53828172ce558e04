"""Dispatch and combine that autograd can see through, so that a mixture of experts trains.

A rank's backward pass serves its peers too: their tokens may need gradients where its own do not.
So every rank makes the same calls, whatever it has that requires a gradient, and combine is tied to
dispatch in the graph, whether or not the experts in between used their rows.
"""

# ruff: noqa: ANN401 (autograd's contexts take any attribute)

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tenon import ep
from tenon.ep import Exchange, Rows

__all__ = ["Handle", "combine", "dispatch"]


@dataclass(frozen=True, eq=False, repr=False)
class Handle:
    """The routing of one dispatch, and its place in the graph."""

    _routing: ep.Handle
    # Stands for the rows' weights, out of reach of experts that work in place.
    _tie: Tensor


def dispatch(
    exchange: Exchange, tokens: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Rows[Tensor], Handle]:
    """Like `Exchange.dispatch`, with gradients for `tokens` and `weights`.

    The tensors need not be contiguous, and `weights` may have any floating-point type.
    """
    with exchange._checking("dispatch"):
        tokens, ids = _dense("tokens", tokens), _dense("ids", ids)
        weights = _dense("weights", weights).float()
        if tokens.is_cuda:
            raise ValueError("there is no gradient on a GPU; use the exchange's own `dispatch`")
    # This puts the call into the graph even if nothing else here requires a gradient.
    anchor = torch.empty(0, requires_grad=True)
    values, weights, tie, rows, routing = _dispatch(exchange, tokens, ids, weights, anchor)
    return replace(rows, values=values, weights=weights), Handle(routing, tie)


def combine(exchange: Exchange, handle: Handle, results: Tensor) -> Tensor:
    """Like `Exchange.combine`, with gradients for `results` and the weights of the dispatch.

    If one rank's backward pass goes through the output, every rank's must, even if it is empty.
    """
    with exchange._checking("combine"):
        results = _dense("results", results)
        if not isinstance(handle, Handle):
            raise TypeError("`handle` must come from tenon.torch.ep.dispatch")
    return _combine(exchange, handle._routing, results, handle._tie)


def _dense(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
    return tensor.contiguous()


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, tokens: Tensor, ids: Tensor, weights: Tensor, _: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Rows[Tensor], ep.Handle]:
        rows, ctx.routing = exchange.dispatch(tokens.detach(), ids, weights.detach())
        ctx.exchange = exchange
        return rows.values, rows.weights, torch.empty_like(rows.weights), rows, ctx.routing

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, values: Tensor, weights: Tensor, tie: Tensor, *_: None
    ) -> tuple[Tensor | None, ...]:
        _join_pass(ctx.exchange)
        tokens = ctx.exchange.combine_unweighted(ctx.routing, values.contiguous())
        weights = ctx.exchange.combine_scalars(ctx.routing, (weights + tie).contiguous())
        return None, tokens, None, weights, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, routing: ep.Handle, results: Tensor, _: Tensor
    ) -> Tensor:
        ctx.exchange, ctx.routing = exchange, routing
        ctx.save_for_backward(results)
        return exchange.combine(routing, results.detach())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output: Tensor) -> tuple[Tensor | None, ...]:
        # This comes first, since under checkpointing it may run the forward calls again.
        (results,) = ctx.saved_tensors
        _join_pass(ctx.exchange)
        rows = ctx.exchange.dispatch_again(ctx.routing, output.contiguous())
        weights = (rows.values.float() * results).sum(1)
        return None, None, rows.values.mul_(rows.weights[:, None]), weights


_dispatch: Callable[..., Any] = _Dispatch.apply
_combine: Callable[..., Tensor] = _Combine.apply

# The latest backward pass that each exchange took part in.
_passes: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()


def _join_pass(exchange: Exchange) -> None:
    """Has this backward pass end with an empty dispatch.

    If this rank's graph lacks a call that its peers make, they meet that dispatch instead, and all
    get a MismatchError. Otherwise they would wait for a rank that has gone on to other things.
    """
    current = torch._C._current_graph_task_id()
    if _passes.get(exchange) != current:
        _passes[exchange] = current
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _end_pass(exchange))


def _end_pass(exchange: Exchange) -> None:
    picks = (0, exchange._top_k)
    tokens = torch.empty(0, exchange._hidden, dtype=getattr(torch, exchange._dtype))
    ids, weights = torch.empty(picks, dtype=torch.int32), torch.empty(picks, dtype=torch.float32)
    exchange.dispatch(tokens, ids, weights)
