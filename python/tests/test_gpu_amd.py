"""Arrays on an AMD GPU, on the stand-in for HIP. The other tests of GPU arrays cover all that does
not depend on the vendor."""

import ctypes
import os
import sys
import tempfile
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import tenon
from tenon._tenon import StreamMark

import ranks
import stand_in

CUDA, ROCM = 2, 10
SIZES = {"hidden": 128, "experts": 2, "top_k": 1, "max_tokens": 1, "dtype": "float32"}
cases = ranks.Cases(size=2)


@pytest.fixture(autouse=True)
def _on_the_stand_in_for_hip(monkeypatch):
    for name, value in stand_in.amd_environment().items():
        monkeypatch.setenv(name, value)


def hip(name, *args):
    assert getattr(ctypes.CDLL("libamdhip64.so.6"), name)(*args) == 0, name


class RocmArray:
    """A copy of `values` on GPU 0, with DLPack alone. It records the `streams` that it is given."""

    def __init__(self, values, device_type=ROCM):
        self.template, self.device_type, self.streams = np.array(values), device_type, []
        hip("hipMalloc", byref(address := c_void_p()), c_size_t(self.template.nbytes))
        self.address = address.value
        ctypes.memmove(self.address, self.template.ctypes.data, self.template.nbytes)

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return stand_in.capsule_of(self, max_version)

    def read(self):
        return read(self.address, self.template)


def read(address, template):
    hip("hipDeviceSynchronize")
    values = np.empty_like(template)
    ctypes.memmove(values.ctypes.data, address, values.nbytes)
    return values.tolist()


@cases.add
def streams_are_spelt_as_dlpack_has_them_for_rocm(group):
    hip("hipStreamCreateWithFlags", byref(own := c_void_p()), 1)
    for stream, spelling in [(None, 0), (0, 0), (1, 0), (2, 0), (own.value, own.value)]:
        array = RocmArray(np.float32([1, 2]) * (group.rank + 1))
        group.all_reduce(array, stream=stream)
        assert (array.read(), array.streams) == ([3, 6], [spelling])
    group.check()


@cases.each("gpu", "gpu:0", "cuda")
def results_are_rocm_arrays_whatever_the_device_is_called(group, device):
    exchange = tenon.ep.Exchange(group, **SIZES, device=device)
    token = np.full((1, 128), group.rank + 1, np.float32)
    arrays = token, np.int32([[1 - group.rank]]), np.float32([[0.5]])
    rows, handle = exchange.dispatch(*map(RocmArray, arrays))
    output = exchange.combine(handle, rows.values)
    assert output.__dlpack_device__() == (ROCM, 0)
    capsule = output.__dlpack__(stream=0)
    description = stand_in.description_in(capsule, is_versioned=False)
    assert description.device_type == ROCM
    assert read(description.data, token) == (token / 2).tolist()
    assert output.__cuda_array_interface__["stream"] == stand_in.LEGACY
    exchange.check()


@cases.add
def an_array_of_the_other_vendor_is_refused(group):
    array = RocmArray(np.float32([1]), device_type=CUDA)
    with pytest.raises(tenon.InvalidArgumentError, match=r"NVIDIA's.*TENON_GPU_RUNTIME=cuda"):
        group.all_reduce(array)
    assert array.streams == []


test_on_two_ranks = cases.test()


def capture_forks_that_wait_for_each_other():
    origin, left, right = streams = [c_void_p() for _ in range(3)]
    for stream in streams:
        hip("hipStreamCreateWithFlags", byref(stream), 1)
    array, graph, executable = RocmArray(np.zeros(3, np.uint8)), c_void_p(), c_void_p()
    hip("hipStreamBeginCapture", origin, 2)
    # Each stream in turn fills a shorter part of the array.
    for earlier, later, count in [(origin, left, 3), (left, right, 2), (right, left, 1)]:
        StreamMark(0, earlier.value).wait(later.value)
        hip("hipMemsetAsync", c_void_p(array.address), count, c_size_t(count), later)
    StreamMark(0, left.value).wait(origin.value)
    hip("hipStreamEndCapture", origin, byref(graph))
    hip("hipGraphInstantiateWithFlags", byref(executable), graph, c_size_t(0))
    hip("hipGraphLaunch", executable, origin)
    return array.read()


def test_marks_let_the_forks_of_a_capture_wait_for_each_other():
    assert ranks.run(capture_forks_that_wait_for_each_other, 1) == [[1, 2, 3]]


def open_a_gpu_with_hip_only_in_a_wheel(library):
    with tempfile.TemporaryDirectory() as packages, tenon.connect() as world:
        folder = Path(packages, "torch", "lib")
        folder.mkdir(parents=True)
        (folder / "libamdhip64.so").symlink_to(library)
        # The stand-in looks for its kernels beside the file that it was loaded from.
        (folder / "kernels").symlink_to(library.parent / "kernels")
        sys.path.append(packages)
        tenon.ep.Exchange(world, **SIZES, device="gpu")
        return "torch" in sys.modules


def test_the_hip_in_pytorchs_wheel_is_found_without_importing_pytorch(monkeypatch):
    library = Path(os.environ["LD_LIBRARY_PATH"].split(":")[0], "libamdhip64.so.6")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert ranks.run(open_a_gpu_with_hip_only_in_a_wheel, 1, library) == [False]
