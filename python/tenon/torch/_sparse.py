"""The allreduce of sparse tensors: every rank gathers all the entries, and adds them up.

The ranks first gather how many entries each has. The entries then go as messages, whose tag numbers
the call. A second collective could not follow in the background, since the ranks would not agree on
its place among the calls that the program has made meanwhile.

The entries of a CUDA tensor go through the host's memory, since the host must learn their number.
"""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

import tenon

from ._call import OWN_TAGS, Call
from ._cuda import is_capturing
from ._staging import check_scalable
from ._work import Step

_FIRST_TAG = OWN_TAGS + 1
_TAGS = 1 << 30
_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def all_reduce(call: Call, tensor: Tensor, op: str) -> None:
    """Starts `call`. The result replaces `tensor`, and is coalesced."""
    if op not in ("sum", "average"):
        raise ValueError(f"a sparse tensor has no {op}; use SUM or AVG, or pass its to_dense()")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"the sparse tensor is on {tensor.device}; pass its cpu()")
    if tensor.is_cuda and is_capturing(tensor.device):
        raise ValueError("a CUDA graph cannot capture a sparse allreduce; pass its to_dense()")
    if tensor.dtype not in _TYPES:
        raise TypeError(f"PyTorch cannot add sparse {tensor.dtype}; pass its to_dense()")
    # PyTorch passes on a real view of a complex tensor, and a sparse view cannot change its base.
    if tensor._base is not None and tensor._base.is_complex():
        tensor = tensor._base
    own = tensor.detach().cpu().coalesce()
    indices, values = own.indices().contiguous(), own.values().resolve_conj().contiguous()
    if call.factor is not None:
        values = check_scalable(values) * float(call.factor)
    form = f"{own.dtype} of shape {list(own.shape)} with {own.sparse_dim()} sparse dimensions"
    header = torch.tensor([len(values), zlib.crc32(form.encode())], device="cpu")
    headers = header.new_empty(call.group.size, 2)
    tag = _FIRST_TAG + call.group._calls() % _TAGS

    def exchange(group: tenon.Group) -> Iterator[Step]:
        lengths, forms = headers.T.tolist()
        if others := [m for m, f in zip(group.members, forms, strict=True) if f != header[1]]:
            raise _mismatch(others, form)
        all_indices = [indices.new_empty(len(indices), length) for length in lengths]
        all_values = values.new_empty(sum(lengths), *values.shape[1:])
        requests = []
        for peer, parts in enumerate(
            zip(all_indices, all_values.split_with_sizes(lengths), strict=True)
        ):
            for mine, theirs in zip((indices, values), parts, strict=True):
                requests.append(group.recv(theirs, peer, tag, async_op=True))
                requests.append(group.send(mine, peer, tag, async_op=True))
        yield from requests
        divisor = group.size if op == "average" else 1
        _store_sum(tensor, torch.cat(all_indices, 1), all_values, divisor)

    call.is_async = True
    call.run(call.group.all_gather, header, headers)
    call.later = exchange(call.group)


def _store_sum(tensor: Tensor, indices: Tensor, values: Tensor, divisor: int) -> None:
    """Every rank adds the same entries in the same order, and so gets the same bits."""
    is_fractional = values.is_floating_point() or values.is_complex()
    # As in a dense reduction, narrow floats are rounded once.
    wide = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    # Each rank's entries came from a valid tensor of this shape.
    total = torch.ops.aten._sparse_coo_tensor_unsafe(indices, wide, tensor.shape).coalesce()
    if divisor > 1:
        total.values().div_(divisor, rounding_mode=None if is_fractional else "trunc")
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


def _mismatch(others: list[int], form: str) -> tenon.MismatchError:
    error = tenon.MismatchError(
        f"this rank passed a sparse {form} to all_reduce, but ranks {others} did not; all ranks "
        "must pass the same type and shape"
    )
    error.ranks = tuple(others)
    return error
