"""Arrays, streams and graphs on the stand-in CUDA driver, as a GPU library would have them.

Only ranks load the driver. `cargo xtask python` says where it is, and `environment` passes that on.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np

LEGACY = 1
_HERE = Path(__file__).parent
_COUNTERS = ["launches", "synchronizations", "allocations", "frees", "copies", "module_loads"]


def environment():
    """The variables that put a process on the stand-in."""
    import pytest

    if not (path := os.environ.get("STAND_IN_LIBRARY_PATH")):
        pytest.skip("it needs the stand-in driver; run it by `cargo xtask python`")
    return {"LD_LIBRARY_PATH": path}


def amd_environment():
    """The variables that put a process on the stand-in for HIP."""
    import pytest

    if not (path := os.environ.get("STAND_IN_AMD_LIBRARY_PATH")):
        pytest.skip("it needs the stand-in for HIP; run it by `cargo xtask python`")
    return {"LD_LIBRARY_PATH": path, "ROCM_PATH": os.environ["STAND_IN_ROCM_PATH"]}


def pytorch_environment(folder):
    """The variables that put PyTorch's CUDA tensors on it too. This builds in `folder`."""
    variables, runtime = environment(), folder / "cudart.so"
    driver = variables["LD_LIBRARY_PATH"].split(":")[0]
    command = ["g++", "-shared", "-fPIC", "-Wall", _HERE / "cudart.cc", "-o", runtime]
    subprocess.run([*command, f"-L{driver}", "-lcuda"], check=True)
    (folder / "sitecustomize.py").write_text("import stand_in.torch_kernels\n")
    return variables | {"LD_PRELOAD": str(runtime), "PYTHONPATH": f"{folder}:{_HERE.parent}"}


@functools.cache
def driver():
    # Tenon prefers the libraries that a process has loaded, and would otherwise take PyTorch's.
    for name in ["libnvrtc.so.13", "libcublas.so.13"]:
        ctypes.CDLL(name)
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_thread_count.restype = ctypes.c_int64
    assert library.cuInit(0) == 0
    _bind(library, 0)
    return library


def _bind(library, gpu):
    context = c_void_p()
    assert library.cuDevicePrimaryCtxRetain(byref(context), gpu) == 0
    assert library.cuCtxSetCurrent(context) == 0


def use_gpu(gpu):
    """Makes it this thread's current one."""
    _bind(driver(), gpu)


def call(name, *args):
    """Calls the driver. An integer is passed as wide as a pointer."""
    status = getattr(driver(), name)(*(c_size_t(a) if type(a) is int else a for a in args))
    assert status == 0, f"{name} failed with {status}"


def _create(name, *args):
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle.value


def new_stream():
    """The handle of a stream that does not wait for the legacy one."""
    return _create("cuStreamCreate", 1)


def synchronize(stream):
    call("cuStreamSynchronize", stream)


def is_idle(stream):
    return driver().cuStreamQuery(c_size_t(stream)) == 0


@contextlib.contextmanager
def held_up(stream):
    """Nothing that is queued on `stream` inside this runs until it ends."""
    libc, semaphore = ctypes.CDLL(None), _semaphore()
    call("cuLaunchHostFunc", stream, libc.sem_wait, semaphore)
    try:
        yield
    finally:
        libc.sem_post(semaphore)


def _semaphore():
    """A semaphore at zero. It is never freed, since a stream may yet come to wait for it."""
    libc = ctypes.CDLL(None)
    libc.calloc.restype = c_void_p
    semaphore = c_void_p(libc.calloc(1, 64))
    assert libc.sem_init(semaphore, 0, 0) == 0
    return semaphore


@contextlib.contextmanager
def counted():
    """Yields a dict, which is then filled with this thread's calls of the driver that were made."""
    read = driver().stand_in_thread_count
    before, counts = {name: read(name.encode()) for name in _COUNTERS}, {}
    yield counts
    counts |= {name: n for name in _COUNTERS if (n := read(name.encode()) - before[name])}


def largest_grid(call):
    """The most blocks that any kernel had of those that `call()` launched on this thread."""
    driver().stand_in_take_largest_grid()
    call()
    return driver().stand_in_take_largest_grid()


class Graph:
    """What is queued on `stream` inside a `with`, in CUDA's strictest mode of capture."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self.stream, 0)
        return self

    def __exit__(self, *_):
        graph = c_void_p()
        call("cuStreamEndCapture", self.stream, byref(graph))
        self._executable = _create("cuGraphInstantiateWithFlags", graph, 0)

    def replay(self):
        call("cuGraphLaunch", self._executable, self.stream)


class _Array:
    """A copy of `values` on a GPU, whose library works on `stream`. With `bfloat16`, it is rounded
    towards zero. It has no `shape`, which neither protocol asks for."""

    def __init__(self, values, stream=LEGACY, *, gpu=0, bfloat16=False, **overrides):
        self.stream, self.gpu, self.is_bfloat16, self.overrides = stream, gpu, bfloat16, overrides
        self.template = self._encode(np.asarray(values))
        use_gpu(gpu)
        # It is never freed, since that would wait for the GPU.
        self.address = _create("cuMemAlloc_v2", self.template.nbytes) if self.template.size else 0
        use_gpu(0)
        ctypes.memmove(self.address, self.template.ctypes.data, self.template.nbytes)

    def _encode(self, values):
        if self.is_bfloat16:
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return np.ascontiguousarray(values)

    def write(self, values):
        """Queues a copy of `values` on the array's stream."""
        source = self._encode(np.broadcast_to(values, self.template.shape))
        source = source.astype(self.template.dtype, order="C")
        call("cuMemcpyHtoDAsync_v2", self.address, source.ctypes.data, source.nbytes, self.stream)

    def read(self):
        """The values, once the array's stream has run all that it has."""
        return _read(self.address, self.template, self.stream, self.is_bfloat16)


class InterfaceArray(_Array):
    """An array with `__cuda_array_interface__` alone. Keywords replace its entries."""

    @property
    def dtype(self):
        return "bfloat16" if self.is_bfloat16 else self.template.dtype

    @property
    def __cuda_array_interface__(self):
        typestr = "<V2" if self.is_bfloat16 else self.template.dtype.str
        own = {"shape": self.template.shape, "typestr": typestr, "data": (self.address, False)}
        return {**own, "version": 3, "stream": self.stream, **self.overrides}


class _Description(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, ctypes.c_int32) for name in ["device_type", "device_id", "dimensions"]),
        ("type_code", ctypes.c_uint8),
    )


class DLPackArray(_Array):
    """An array with DLPack alone. It records the `streams` that consumers have named."""

    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.streams = []

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        if stream not in (-1, self.stream):
            event = _create("cuEventCreate", 2)
            call("cuEventRecord", event, self.stream)
            call("cuStreamWaitEvent", stream or LEGACY, event, 0)
        lay = self.overrides.get("lay", np.asarray)
        return capsule_of(self, max_version, lay, self.is_bfloat16)


def capsule_of(array, max_version, lay=np.asarray, is_bfloat16=False):
    """A DLPack capsule for the memory at the `address` of `array`, shaped like its `template`."""
    # NumPy makes the capsule, as if the memory were the host's, and this corrects that.
    memory = (ctypes.c_char * array.template.nbytes).from_address(array.address or 8)
    memory.owner = array
    view = np.frombuffer(memory, array.template.dtype).reshape(array.template.shape)
    capsule = lay(view).__dlpack__(max_version=max_version)
    description = description_in(capsule, is_versioned=bool(max_version))
    description.device_type, description.device_id = array.__dlpack_device__()
    if is_bfloat16:
        description.type_code = 4
    return capsule


def description_in(capsule, *, is_versioned):
    name, offset = (b"dltensor_versioned", 32) if is_versioned else (b"dltensor", 0)
    pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return _Description.from_address(address + offset)


class OldDLPackArray(DLPackArray):
    """As before version 1.0 of DLPack."""

    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


def download(array):
    """The values of a `tenon.GpuArray`, once its stream has run all that it has."""
    interface, is_bfloat16 = array.__cuda_array_interface__, array.dtype == "bfloat16"
    template = np.empty(interface["shape"], "<u2" if is_bfloat16 else interface["typestr"])
    return _read(interface["data"][0], template, interface["stream"], is_bfloat16)


def _read(address, template, stream, is_bfloat16):
    values = np.empty_like(template)
    synchronize(stream)
    ctypes.memmove(values.ctypes.data, address, values.nbytes)
    return (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values
