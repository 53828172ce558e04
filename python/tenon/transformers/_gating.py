"""Finds out whether the fused layer has the function between a module's two projections.

Names would not tell: families override `_apply_gate`, and keep limits in attributes of their own.
So the module's function is run on numbers of all sizes, and compared with each of the layer's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tenon.moe import _Gating
from tenon.torch._moe import ACTIVATIONS, activate

_PLAIN = frozenset([bool, int, float, str, type(None)])
_PROBE_VALUES = 8192

# For each module, what its function depended on when it was probed, and the outcome.
_known: weakref.WeakKeyDictionary[Any, tuple[list[object], _Gating | None]] = (
    weakref.WeakKeyDictionary()
)


def own_function(module: Any) -> Callable[[Tensor], Tensor]:  # noqa: ANN401
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return function


def fused_gating(module: Any, width: int) -> _Gating | None:  # noqa: ANN401
    """The fused layer's equal of the module's function on rows of `width`, if it has one."""
    attributes, function = vars(module), own_function(module)
    state = [value for value in attributes.values() if type(value) in _PLAIN]
    state += [getattr(function, "__func__", function), attributes.get("act_fn")]
    state += module._modules.values()
    known = _known.get(module)
    if known is None or known[0] != state:
        known = _known[module] = state, _probe(module, width)
    return known[1]


@torch.no_grad()
def _probe(module: Any, width: int) -> _Gating | None:  # noqa: ANN401
    # An activation with parameters may equal one of the layer's only until it is trained.
    if width == 0 or any(any(True for _ in child.parameters()) for child in module.children()):
        return None
    # Half the rows are where activations bend, and the rest reach past any limit.
    random = torch.Generator().manual_seed(0)
    shape = (2, max(4, _PROBE_VALUES // width), width)
    near, far = 3 * torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")
    probe = torch.cat([near, far.sign() * 10 ** (far.abs() * 1.2).clamp(max=12)])
    with torch.autocast("cpu", enabled=False):
        found = own_function(module)(probe.clone())
    for gating in _candidates(module):
        expected = activate(gating, probe)
        # An activation's error near zero is absolute, and the up projection multiplies it.
        slack = _up_magnitudes(gating, probe) + expected.abs()
        if found.shape == expected.shape and ((found - expected).abs() <= 1e-5 * slack).all():
            return gating
    return None


def _candidates(module: Any) -> Iterator[_Gating]:  # noqa: ANN401
    alpha = getattr(module, "swiglu_alpha", getattr(module, "alpha", None))
    limit = getattr(module, "swiglu_limit", getattr(module, "limit", None))
    for gate in ["halves", "interleaved"] if module.has_gate else ["none"]:
        yield from (_Gating(activation, gate) for activation in ACTIVATIONS)
        if module.has_gate and isinstance(alpha, int | float) and isinstance(limit, int | float):
            yield _Gating("clamped-swiglu", gate, alpha, limit)


def _up_magnitudes(gating: _Gating, probe: Tensor) -> Tensor | float:
    if gating.gate == "none" or gating.activation == "clamped-swiglu":
        return 1.0
    return (probe.tensor_split(2, dim=1)[1] if gating.gate == "halves" else probe[:, 1::2]).abs()
