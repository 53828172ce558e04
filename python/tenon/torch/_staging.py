"""Gives Tenon contiguous memory for tensors that are laid out in some other way.

A copy lies on its tensor's device, and on a GPU is queued on the current stream.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def _is_dense(tensor: Tensor) -> bool:
    """Any other tensor goes to Tenon as it is, and is refused there with the reason."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and (tensor.is_cpu or tensor.is_cuda)


def _needs_copy(tensor: Tensor) -> bool:
    """Whether a dense tensor's memory differs from its values, read in order."""
    return _is_dense(tensor) and (
        not tensor.is_contiguous()
        or tensor.is_conj()
        or tensor.is_neg()
        # A wrapper, such as the result of a functional collective, has no memory of its own.
        or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH
    )


def tensors_in(argument: object) -> Iterator[Tensor]:
    """The tensors in an argument, at any depth of lists."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from tensors_in(item)


def counts(blocks: Sequence[Tensor]) -> list[int] | None:
    """The blocks' lengths, if they differ."""
    lengths = [block.numel() for block in blocks]
    return lengths if len(set(lengths)) > 1 else None


def check_scalable(tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"PREMUL_SUM takes floats, not {tensor.dtype}; multiply first, and use SUM")
    return tensor


class Staging:
    """The buffers of one call, and the copies back to make once it is complete."""

    # What every input is multiplied by, in a copy.
    factor: float | Tensor | None = None

    def __init__(self) -> None:
        self._copies_back: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor) -> Tensor:
        if self.factor is not None and _is_dense(tensor):
            return _copy(_like(check_scalable(tensor)), tensor).mul_(self.factor)
        return _copy(_like(tensor), tensor) if _needs_copy(tensor) else tensor

    def output(self, tensor: Tensor) -> Tensor:
        return self._defer_copy(tensor, _like(tensor)) if _needs_copy(tensor) else tensor

    def in_place(self, tensor: Tensor) -> Tensor:
        staged = self.input(tensor)
        return tensor if staged is tensor else self._defer_copy(tensor, staged)

    def inputs(self, blocks: Sequence[Tensor]) -> Tensor:
        """One buffer that holds the blocks end to end."""
        whole, parts = _join(blocks)
        for block, part in parts:
            _copy(part, block)
        return whole if self.factor is None else self.input(whole)

    def outputs(self, blocks: Sequence[Tensor]) -> Tensor:
        """One buffer that takes the blocks end to end."""
        whole, parts = _join(blocks)
        for block, part in parts:
            self._defer_copy(block, part)
        return whole

    def copy_back(self) -> None:
        for tensor, staged in self._copies_back:
            _copy(tensor, staged)
        self._copies_back = []

    def _defer_copy(self, tensor: Tensor, staged: Tensor) -> Tensor:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(length > 1 and step == 0 for length, step in steps):
            raise ValueError(
                "an output is expanded, so its elements share memory; pass its clone()"
            )
        self._copies_back.append((tensor, staged))
        return staged


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _copy(to: Tensor, source: Tensor) -> Tensor:
    # Autograd must see no more of this than of Tenon's own writes, and only inference mode may
    # write to every kind of tensor.
    with torch.inference_mode():
        to.data.copy_(source)
    return to


def _join(blocks: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """A buffer for all the blocks, and the part of it that stands in for each, if any must."""
    first, lengths = blocks[0], [block.numel() for block in blocks]
    for block in blocks:
        if not _is_dense(block):
            return block, []
        if block.dtype != first.dtype:
            raise TypeError(
                f"a list of tensors mixes {first.dtype} and {block.dtype}; use one type"
            )
        if block.device != first.device:
            raise ValueError(
                f"a list of tensors mixes {first.device} and {block.device}; use one device"
            )
    if _lie_end_to_end(blocks):
        return first.detach().as_strided([sum(lengths)], [1]), []
    whole = torch.empty(sum(lengths), dtype=first.dtype, device=first.device)
    parts = zip(blocks, whole.split_with_sizes(lengths), strict=True)
    return whole, [(block, part.view(block.shape)) for block, part in parts]


def _lie_end_to_end(blocks: Sequence[Tensor]) -> bool:
    """Whether the blocks are consecutive views of one tensor, as `chunk` and `split` give."""
    if any(map(_needs_copy, blocks)):
        return False
    storage, offset = blocks[0].untyped_storage(), blocks[0].storage_offset()
    for block in blocks:
        if block.untyped_storage() is not storage or block.storage_offset() != offset:
            return False
        offset += block.numel()
    return True
