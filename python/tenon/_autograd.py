"""A node of autograd's graph for a call that has no gradient. Importing this imports PyTorch."""

# ruff: noqa: ANN401 (autograd's contexts take any attribute)

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tenon import InvalidArgumentError


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, message: str, *_: object) -> torch.Tensor:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise InvalidArgumentError(ctx.message)


attach: Callable[..., object] = _NoGradient.apply
