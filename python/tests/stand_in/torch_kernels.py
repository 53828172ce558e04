"""Importing this has the CPU compute PyTorch's operators on CUDA tensors, whose kernels the
stand-in driver cannot run. The stand-in's device memory is mapped into the process.

Allocation, views and plain copies are left to PyTorch, so they are ordered on streams and captured
in graphs as on a GPU. Any other operator first waits for the current stream, and for no other.
"""

import ctypes

# Before PyTorch loads its own, so that Tenon finds the kernels that other tests have compiled.
ctypes.CDLL("libnvrtc.so.13")

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

aten = torch.ops.aten
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.record_stream, aten.resize_, aten.set_, aten._local_scalar_dense, aten._unsafe_view),
}


def _is_cuda(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, torch.Tensor) and value.is_cuda


def _needs_no_kernel(operator, args, keywords):
    name, tensors = operator.overloadpacket, [a for a in args if isinstance(a, torch.Tensor)]
    if operator.namespace != "aten" or operator.is_view or name in _NO_KERNEL:
        return True
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return True
    forms = {(tensor.dtype, tensor.shape) for tensor in tensors}
    is_plain = len(forms) == 1 and all(tensor.is_contiguous() for tensor in tensors)
    is_plain = is_plain and keywords.get("dtype") in (None, tensors[0].dtype)
    return is_plain and name in (aten.copy_, aten.clone, aten._to_copy)


def _on_cpu(value):
    """A CPU tensor over the same memory."""
    if not _is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    whole = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    place = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(whole, *place)


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        keywords = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            # DTensor works out shapes with tensors that have no memory.
            return operator(*args, **keywords)
        if any(kind is not torch.Tensor for kind in types):
            # A wrapper such as DTensor goes first, and comes back here with its plain tensors.
            return NotImplemented
        on_gpu = [leaf for leaf in tree_leaves((args, keywords)) if _is_cuda(leaf)]
        if on_gpu and operator.namespace in ("c10d", "fsdp") and not on_gpu[0].is_sparse:
            # These call other operators, so this mode must stay on while they run.
            with self:
                return operator.redispatch(_CUDA, *args, **keywords)
        if not on_gpu or _needs_no_kernel(operator, args, keywords):
            return operator(*args, **keywords)
        device = keywords.get("device") or on_gpu[0].device
        if operator is aten.zeros.default:
            return self._zero(torch.empty(*args, **keywords))
        if operator is aten.zero_.default and args[0].is_contiguous():
            return self._zero(args[0])
        torch.cuda.current_stream(getattr(on_gpu[0], "device", on_gpu[0])).synchronize()
        originals = {}

        def there(value):
            alias = _on_cpu(value)
            originals[id(alias)] = alias, value
            return alias

        def back(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals and operator._schema.is_mutable:
                return originals[id(value)][1]
            made = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
            _on_cpu(made).copy_(value)
            return made

        return tree_map(back, operator(*tree_map(there, args), **tree_map(there, keywords)))

    @staticmethod
    def _zero(tensor):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        place = ctypes.c_void_p(tensor.data_ptr()), 0, ctypes.c_size_t(tensor.nbytes)
        assert ctypes.CDLL(None).cudaMemsetAsync(*place, stream) == 0
        return tensor


_Kernels().__enter__()
