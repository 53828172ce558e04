"""Runs one of transformers' experts modules.

No tensor is kept from one call to the next: `load_state_dict`, `to`, FSDP and expert parallelism
all replace a module's parameters.
"""

# ruff: noqa: ANN401 (transformers' modules have no common class)

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tenon import InvalidArgumentError, _arrays, moe
from tenon.ep import Exchange
from tenon.gemm import PackedWeights
from tenon.torch._moe import Steps, local_ids

from ._gating import fused_gating, own_function

_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# Dynamo cannot see into the native module, so it breaks its graph around these functions.
uncompiled: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = torch.compiler.disable


@uncompiled
def forward(module: Any, hidden_states: Tensor, *picks: Tensor, **named: Tensor) -> Tensor:
    """What `experts_implementation="tenon"` calls. Families differ in their names for the picks."""
    ids, weights = *picks, *named.values()
    if named and ids.is_floating_point():
        ids, weights = weights, ids
    block = Block(module)
    # An id that equals the number of experts means none.
    return block(hidden_states, local_ids(ids, 0, block.experts, block.experts), weights)


class Block:
    """The experts that a module holds at this moment."""

    def __init__(self, module: Any) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise not_covered(module, "a trace cannot record them", "trace with other experts")
        self._module, names = module, projection_names(module)
        self._up, self._down = (projection(module, name) for name in names)
        self.experts = self._up.shape[0]
        own = self._up.dtype
        self.dtype: torch.dtype = getattr(torch, own) if isinstance(own, str) else own
        self._biases: list[Any] = [
            getattr(module, f"{name}_bias").to(self.dtype) if module.has_bias else None
            for name in names
        ]

    def __call__(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, exchange: Exchange | None = None
    ) -> Tensor:
        """An id of -1 means none. As in transformers' `grouped_mm`, tokens take the weights' type,
        which they may not have under autocast."""
        module, (up_bias, down_bias) = self._module, self._biases
        arrays = self._up, self._down, up_bias, down_bias
        finish = module._apply_post_expert_norm if module.has_post_expert_norm else None
        gating = None
        if finish is None and not _arrays.is_tracked(tokens, weights, *arrays):
            gating = fused_gating(module, self._up.shape[1])
        experts: Callable[..., Tensor]
        if gating is None:
            experts = Steps(*arrays, own_function(module), finish)
        else:
            options: dict[str, Any] = {"up_bias": up_bias, "down_bias": down_bias}
            experts = moe.Experts(self._up, self._down, **gating._asdict(), **options)
        if tokens.dtype is self.dtype:
            return experts(tokens, ids, weights, exchange)
        return experts(tokens.to(self.dtype), ids, weights, exchange).to(tokens.dtype)


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def projection(module: Any, name: str) -> Tensor | PackedWeights:
    """The weights `name` as (experts, n, k)."""
    weights = getattr(module, name, None)
    return weights if isinstance(weights, PackedWeights) else checked(module, name, weights)


def checked(module: Any, name: str, weights: object) -> Tensor:
    """`weights`, which are laid out as the parameter `name` is, as (experts, n, k)."""
    if not isinstance(weights, Tensor) or type(weights) not in (nn.Parameter, Tensor):
        raise not_covered(
            module,
            f"`{name}` is a {type(weights).__name__}, not a plain tensor",
            "load the model unquantised, and shard its experts with `ep_size` alone",
        )
    if not weights.is_cpu:
        problem = f"`{name}` is on the device {weights.device}"
        raise not_covered(module, problem, "move the model to the CPU")
    if weights.dtype not in _TYPES:
        remedy = "load the model in float32, float16 or bfloat16"
        if weights.dtype.itemsize == 1:
            remedy += ", dequantised, and then call tenon.transformers.quantise"
        raise not_covered(module, f"`{name}` holds {weights.dtype}", remedy)
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        weights = weights.contiguous()
    return weights.mT if module.is_transposed else weights


def not_covered(module: Any, problem: str, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Tenon does not cover these {type(module).__name__}: {problem}; {remedy}, or choose "
        "another `experts_implementation`"
    )
