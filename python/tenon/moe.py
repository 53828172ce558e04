"""The experts of a mixture-of-experts layer in one call, and a router for them.

    experts = Experts(up, down, activation="silu")
    ids, weights = route(logits, top_k=2)
    output = experts(tokens, ids, weights)  # or exchange=, for experts that are spread over ranks

Arrays are NumPy's or PyTorch's. Under autograd, both calls have gradients on the CPU. The experts
also take any library's arrays on a GPU.
"""

# ruff: noqa: ANN401 (an array is NumPy's or PyTorch's, and neither need be installed)

from __future__ import annotations

import importlib
import operator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from tenon import InvalidArgumentError, _arrays, _tenon, _weights
from tenon._arrays import check_shape
from tenon._tenon import check_layers as check
from tenon.ep import Exchange

__all__ = ["Experts", "check", "route"]

_Array = TypeVar("_Array")

_NO_GRADIENT = "tenon.moe.Experts has no gradient with `fp8` or `out`; leave them out to train"
_NO_GPU_GRADIENT = "tenon.moe.Experts has no gradient on a GPU; use PyTorch's own matmul to train"


class _Gating(NamedTuple):
    """What happens between the two projections."""

    activation: str
    gate: str
    alpha: float = 1.702
    limit: float = 7.0


class Experts:
    """Experts that each compute `down @ (activation(gate) * up)`, where `up @ token` gives both.

    It holds its arrays with no copy, and each call reads them as they are then.
    """

    def __init__(
        self,
        up: object,
        down: object,
        activation: str = "silu",
        gate: str = "halves",
        *,
        up_bias: object = None,
        down_bias: object = None,
        alpha: float = 1.702,
        limit: float = 7.0,
    ) -> None:
        """`up` is (experts, 2 * inner, hidden) and `down` is (experts, hidden, inner), each in any
        form that `tenon.gemm.grouped` takes. A bias has a value for each row of its projection.

        `gate` says how `up` holds the gate's rows: "halves" if they come first, "interleaved" if
        they are the even ones, and "none" if there are none and `up` has only `inner` rows.

        `activation` is "silu", "gelu", "gelu-tanh", "relu2", or gpt-oss's "clamped-swiglu", which
        alone uses `alpha` and `limit`.
        """
        self._given = (up, down, up_bias, down_bias)
        self._gating = _Gating(activation, gate, alpha, limit)
        first, second = _weights.stored("up", up), _weights.stored("down", down)
        experts, rows, self._hidden = first.shape
        if up_bias is not None:
            check_shape("up_bias", up_bias, experts=experts, rows=rows)
        if down_bias is not None:
            check_shape("down_bias", down_bias, experts=experts, hidden=self._hidden)
        self._parts = (first, second, up_bias, down_bias, self._gating)
        _tenon.check_experts(self._parts)

    def __call__(
        self,
        tokens: _Array,
        ids: object,
        weights: object,
        exchange: Exchange | None = None,
        fp8: bool = False,
        out: _Array | None = None,
        *,
        stream: object = None,
        multiprocessors: int | None = None,
    ) -> _Array:
        """For each of `tokens`, the weighted sum of its experts' results.

        `ids` and `weights` are (tokens, top_k). Ids are int32 or int64, and -1 means no expert.
        Weights are float32, or in PyTorch of any floating-point type.

        With an `exchange`, these are this rank's experts, the ids number those of all ranks, and
        every rank must make the call. `fp8` then dispatches the tokens in FP8.

        On a GPU the call is queued on the stream of `tokens`, or on `stream`. It takes at most so
        many `multiprocessors`, which by default is the exchange's cap.
        """
        if exchange is None:
            if fp8:
                raise InvalidArgumentError("`fp8` is how tokens travel, so it needs an `exchange`")
            tokens, ids, weights, result = self._checked(tokens, ids, weights, out, stream)
        elif isinstance(exchange, Exchange):
            with exchange._checking("forward"):
                exchange._check_picks(tokens, ids, weights)
                tokens, ids, weights, result = self._checked(tokens, ids, weights, out, stream)
        else:
            raise InvalidArgumentError(f"`exchange` must be a tenon.ep.Exchange, not {exchange!r}")

        inputs = (tokens, weights, *self._given, self._parts[0].scales, self._parts[1].scales)
        native = None if exchange is None else exchange._native
        if _arrays.is_on_gpu(tokens):
            place = stream, multiprocessors
            _tenon.run_gpu_experts(self._parts, (tokens, ids, weights), result, native, fp8, place)
            result = _arrays.converter(tokens)(result) if out is None else out
            return _arrays.forbid_backward(result, _NO_GPU_GRADIENT, *inputs)
        is_tracked = _arrays.is_tracked(*inputs) and _arrays.is_tensor(tokens)
        if is_tracked and out is None and not fp8:
            return cast(_Array, _autograd().run(self, tokens, ids, weights, exchange))
        _tenon.run_experts(self._parts, (tokens, ids, weights), None, result, native, fp8)
        return _arrays.forbid_backward(result, _NO_GRADIENT, *inputs) if is_tracked else result

    def _checked(
        self, tokens: Any, ids: Any, weights: Any, out: _Array | None, stream: object
    ) -> tuple[Any, Any, Any, _Array]:
        """The arguments as the native module takes them, with a new array if there is no `out`."""
        count, _ = shape = check_shape("tokens", tokens, tokens=None, hidden=self._hidden)
        _, top_k = check_shape("ids", ids, tokens=count, top_k=None)
        check_shape("weights", weights, tokens=count, top_k=top_k)
        if stream is not None and not _arrays.is_on_gpu(tokens):
            _arrays.check_no_stream("tokens", stream)
        if _arrays.is_tensor(tokens) and _arrays.is_tensor(ids) and _arrays.is_tensor(weights):
            tokens, ids = tokens.contiguous(), ids.contiguous()
            weights = weights.float().contiguous() if weights.is_floating_point() else weights
        if out is None:
            return tokens, ids, weights, _arrays.new(tokens, shape, stream=stream)
        check_shape("out", out, tokens=count, hidden=self._hidden)
        return tokens, ids, weights, out


def route(
    logits: _Array,
    top_k: int,
    score: str = "softmax",
    *,
    normalise: bool = True,
    bias: object = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[_Array, _Array]:
    """Picks each token's `top_k` experts. Returns their ids in int32 and weights in float32.

    `logits` is (tokens, experts), and `score` is "softmax" or "sigmoid". The weights are the picked
    scores, divided by their sum if `normalise`, and multiplied by `scale`.

    As in DeepSeek-V3, a float32 `bias` is added to the scores for picking alone, and with `groups`
    of consecutive experts, only those in a token's best `top_groups` can be picked.
    """
    tokens, experts = check_shape("logits", logits, tokens=None, experts=None)
    if not hasattr(top_k, "__index__") or not 0 < (top_k := operator.index(top_k)) <= experts:
        raise InvalidArgumentError(f"`top_k` is {top_k!r}, but must be from 1 to {experts}")
    if bias is not None:
        check_shape("bias", bias, experts=experts)
    routing = {
        "experts": experts,
        "top_k": top_k,
        "score": score,
        "normalise": normalise,
        "bias": bias,
        "groups": groups,
        "top_groups": top_groups,
        "scale": scale,
    }
    ids, weights = (_arrays.new(logits, (tokens, top_k), dtype) for dtype in ("int32", "float32"))
    _tenon.route(routing, logits, ids, weights)
    if _arrays.is_tracked(logits):
        weights = _autograd().picked_weights(logits, ids, score, normalise) * scale
    return ids, weights


def _autograd() -> ModuleType:
    """The same computations in steps that autograd can see. Importing them imports PyTorch."""
    return importlib.import_module("tenon.torch._moe")
