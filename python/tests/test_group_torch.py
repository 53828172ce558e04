"""PyTorch's tensors as buffers, and its stores."""

import gc
import os
import tempfile
import warnings
import weakref

import numpy as np
import pytest
import tenon

from ranks import Cases

torch = pytest.importorskip("torch")
cases = Cases(size=2)

REDUCED = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
MOVED = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu complex32 bfloat16 uint16"


@cases.each(*REDUCED.split(), "bool", "complex64", "complex128")
def tensors_are_reduced_where_they_are(group, name):
    whole = torch.arange(8).to(getattr(torch, name))
    group.all_reduce(whole[2:6].view(2, 2))
    group.all_reduce(whole[7], async_op=True).wait()
    group.all_reduce(whole[:0])
    assert whole.tolist() == torch.tensor([0, 1, 4, 6, 8, 10, 6, 14]).to(whole.dtype).tolist()


@cases.each(*MOVED.split())
def tensors_move(group, name):
    expected = torch.arange(64, dtype=torch.uint8).view(2, -1)
    whole = torch.zeros_like(expected)
    whole[group.rank] = expected[group.rank]
    typed = whole.view(getattr(torch, name))
    group.all_gather(typed[group.rank], typed)
    assert torch.equal(whole, expected)


class Plain(torch.Tensor):
    pass


@cases.add
def parameters_subclasses_and_arrays_mix(group):
    weight = torch.nn.Parameter(torch.ones(3))
    group.all_reduce(weight if group.rank else weight.detach().numpy())
    group.all_reduce(weight.detach().as_subclass(Plain))
    assert weight.tolist() == [4, 4, 4] and weight.requires_grad


@cases.add
def kinds_of_fp8_are_told_apart(group):
    dtype = [torch.float8_e4m3fn, torch.float8_e5m2][group.rank]
    with pytest.raises(tenon.MismatchError, match="float8_e5m2"):
        group.all_gather(torch.zeros(1, dtype=dtype), torch.zeros(2, dtype=dtype))


@cases.add
def a_storage_in_flight_outlives_its_place_in_the_tensor(group):
    tensor = torch.zeros(1 << 20)
    storage = weakref.ref(tensor.untyped_storage())
    request = group.recv(tensor, group.rank, async_op=True)
    tensor.set_(torch.zeros(1))
    del tensor
    gc.collect()
    kept = storage()
    group.send(torch.ones(1 << 20), group.rank)
    request.wait()
    assert torch.empty(0).set_(kept).sum() == 1 << 20
    del kept
    assert storage() is None


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


UNFIT = {
    "not contiguous": lambda: torch.ones(2, 3).T,
    "contiguous": lambda: torch.ones(1).expand(4),
    "sparse_coo": lambda: torch.ones(2).to_sparse(),
    "sparse_csr": lambda: torch.ones(2, 2).to_sparse_csr(),
    "device meta": lambda: torch.ones(2, device="meta"),
    "quantised": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
    "unsupported type torch.bits8": lambda: torch.empty(2, dtype=torch.bits8),
    "conjugate": lambda: torch.ones(2, dtype=torch.complex64).conj(),
    "negated": lambda: torch.ones(1, dtype=torch.complex64).conj().imag,
    "not aligned": lambda: torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1),
    "freed": freed,
    "no storage": lambda: torch._efficientzerotensor(4),
    "Wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
    "no sum of float8_e5m2": lambda: torch.zeros(2, dtype=torch.float8_e5m2),
}


@cases.each(*UNFIT)
def an_unfit_tensor_is_refused_on_every_rank(group, words):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = UNFIT[words]() if group.rank == 1 else torch.ones(2)
    with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
        group.all_reduce(tensor)
    assert caught.value.ranks == (1,)


@cases.add
def ranks_meet_through_a_store_of_pytorch(group):
    with tempfile.TemporaryDirectory() as folder:
        path = bytearray(os.fsencode(folder))
        group.broadcast(path)
        store = torch.distributed.FileStore(os.path.join(os.fsdecode(bytes(path)), "store"))
        with tenon.connect(store=torch.distributed.PrefixStore("job", store)) as world:
            total = np.array(1)
            world.all_reduce(total)
        assert total == 2 and store.num_keys() > 0
        del store
        group.barrier()


test_tensors = cases.test()
