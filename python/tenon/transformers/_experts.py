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

from tenon import InvalidArgumentError, _tenon
from tenon._arrays import check_shape, is_tracked
from tenon._weights import stored
from tenon.ep import Exchange
from tenon.gemm import PackedWeights
from tenon.torch._moe import Share, Steps

from ._gating import fused_gating, own_function

_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# `torch.jit.trace` would record the output as uninitialised memory. PyTorch is retiring it.
_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)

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
    return block(hidden_states, ids, weights, Share(0, block.experts, block.experts))


class Block:
    """The experts that a module holds at this moment.

    Decoding makes and calls one for each block and token, with cold caches. So this calls the
    native module itself, which costs less than making and calling a `tenon.moe.Experts`.
    """

    def __init__(self, module: Any) -> None:
        if _is_tracing():
            raise not_covered(module, "a trace cannot record them", "run them without tracing")
        up, down = projection_names(module)
        self._module, self._up, self._down = (
            module,
            projection(module, up),
            projection(module, down),
        )
        self.experts, self._width, self._hidden = self._up.shape
        own = self._up.dtype
        self.dtype: torch.dtype = getattr(torch, own) if isinstance(own, str) else own
        self._biases: tuple[Any, Any] = None, None
        if module.has_bias:
            up_bias, down_bias = getattr(module, f"{up}_bias"), getattr(module, f"{down}_bias")
            self._biases = up_bias.to(self.dtype), down_bias.to(self.dtype)

    def __call__(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        share: Share,
        exchange: Exchange | None = None,
    ) -> Tensor:
        """Runs the experts of `share`, which with an `exchange` are those of all its ranks."""
        if tokens.dtype is not self.dtype:
            # They can differ under autocast. transformers' `grouped_mm` does the same.
            return self(tokens.to(self.dtype), ids, weights, share, exchange).to(tokens.dtype)
        if ids.ndim != 2 or ids.shape != weights.shape or tokens.shape != (len(ids), self._hidden):
            count, _ = check_shape("hidden_states", tokens, tokens=None, hidden=self._hidden)
            _, top_k = check_shape("top_k_index", ids, tokens=count, top_k=None)
            check_shape("top_k_weights", weights, tokens=count, top_k=top_k)

        module, arrays = self._module, (self._up, self._down, *self._biases)
        finish = module._apply_post_expert_norm if module.has_post_expert_norm else None
        can_fuse = finish is None and not is_tracked(tokens, weights, *arrays)
        if not can_fuse or (gating := fused_gating(module, self._width)) is None:
            steps = Steps(*arrays, own_function(module), finish)
            return steps(tokens, share.local_ids(ids), weights, exchange)

        experts = stored("up", self._up), stored("down", self._down), *self._biases, gating
        inputs = tokens.contiguous(), ids.contiguous(), weights.float().contiguous()
        output, native = torch.empty_like(inputs[0]), None if exchange is None else exchange._native
        _tenon.run_experts(experts, inputs, share, output, native, False)
        return output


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
            "keep the experts out of export, tensor parallelism and other libraries' quantisers",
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
