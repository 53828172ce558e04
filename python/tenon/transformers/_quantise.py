"""Replaces the parameters of a model's experts with packed, quantised weights."""

# ruff: noqa: ANN401 (transformers' modules have no common class)

from __future__ import annotations

from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from tenon import InvalidArgumentError, gemm

from ._experts import checked, not_covered, projection_names

_ONLY_TENON = 'these experts are quantised, so only experts_implementation="tenon" can run them'


def quantise(
    model: nn.Module, format: str, *, group_size: int | None = None, zero_points: bool | None = None
) -> None:
    """Quantises the experts of `model` in place, as `tenon.gemm.quantise` does, and frees the
    originals. The model then runs Tenon's experts. After an error it is as it was.

    The experts stop being parameters, and are not trained. `state_dict` gives them dequantised, and
    `load_state_dict` quantises what it is given. In a sharded model each rank does its own.
    """
    modules: list[Any] = [module for module in model.modules() if _is_experts(module)]
    if not modules:
        raise InvalidArgumentError(
            f"`model` is a {type(model).__name__} with no experts that take an "
            "`experts_implementation`; if transformers has quantised them, load them dequantised"
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise InvalidArgumentError(
            "`model` is under FSDP, which keeps hold of the experts' parameters; "
            "to quantise it, shard it with `tp_size` and `ep_size` alone"
        )
    options = {"format": format, "group_size": group_size, "zero_points": zero_points}
    made = [
        {name: _Quantised(module, name, getattr(module, name, None), options) for name in names}
        for module, names in zip(modules, map(projection_names, modules), strict=True)
    ]
    for module, projections in zip(modules, made, strict=True):
        for name, weights in projections.items():
            delattr(module, name)
            setattr(module, name, weights)
        module.config._experts_implementation_internal = "tenon"
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    _unmap_checkpoint(model)


def _unmap_checkpoint(model: nn.Module) -> None:
    """Copies the tensors that lie in a checkpoint's file.

    transformers maps the whole file, so the experts' pages stay while any tensor refers to it.
    """
    for tensor in chain(model.parameters(), model.buffers()):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        is_dense = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
        # A storage can be resized only if PyTorch allocated it.
        if is_dense and local.is_cpu and not local.untyped_storage().resizable():
            with torch.inference_mode(local.is_inference()):
                local.data = local.detach().clone()


def _is_experts(module: nn.Module) -> bool:
    """transformers gives these attributes to every module that takes an implementation."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


class _Quantised(gemm.PackedWeights):
    """Stands where a parameter stood, and knows enough of it to give it back."""

    def __init__(self, module: Any, name: str, parameter: Any, options: dict[str, Any]) -> None:
        if isinstance(parameter, _Quantised):
            raise InvalidArgumentError("`model` is quantised already; load it again first")
        self.options, self.sharding = options, None
        if isinstance(parameter, DTensor):
            if parameter.placements != (Shard(0),):
                problem = f"`{name}` is sharded as {parameter.placements}"
                raise not_covered(module, problem, "shard the experts with `ep_size` alone")
            self.sharding = parameter.device_mesh, parameter.placements
            parameter = parameter.to_local()
        weights = checked(module, name, parameter).detach()
        super().__init__(gemm.quantise(weights, **options), weights.dtype)

    def parameter(self, module: Any) -> Tensor:
        """The dequantised weights, laid out and sharded as the parameter was."""
        weights: Tensor = self.dequantise(self.dtype)
        weights = weights.mT.contiguous() if module.is_transposed else weights
        return DTensor.from_local(weights, *self.sharding) if self.sharding else weights

    # Other implementations take this for a tensor, and these two tell them why it is not.

    def __getitem__(self, _: object) -> NoReturn:
        raise InvalidArgumentError(_ONLY_TENON)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"there is no `{name}`: {_ONLY_TENON}")


def _save(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    for name in projection_names(module):
        state[prefix + name] = getattr(module, name).parameter(module)


def _load(
    module: Any,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    for name in projection_names(module):
        old, key = getattr(module, name), prefix + name
        if key not in state:
            missing.append(key)
            continue
        new = _Quantised(module, name, state.pop(key).to(getattr(torch, old.dtype)), old.options)
        if (new.shape, new.sharding) == (old.shape, old.sharding):
            setattr(module, name, new)
        else:
            errors.append(f"size mismatch for {key}: its experts are {new.shape}, not {old.shape}")
