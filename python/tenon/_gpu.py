"""The parts of working with a GPU that are about Python's packages. It loads no runtime."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tenon._tenon import GpuArray

# DLPack's types of device for CUDA's memory, ROCm's, and CUDA's managed memory.
_DLPACK_GPUS = (2, 10, 13)
# Where NVIDIA's wheels put NVRTC and cuBLAS: for CUDA 13, and then for CUDA 12.
_NVIDIA_PACKAGES = ("nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/cublas")
# The packages that may carry HIP. Taking PyTorch's keeps to one copy if it is imported later.
_AMD_PACKAGES = ("torch", "_rocm_sdk_core")

_importers: dict[type, Callable[[GpuArray], Any] | None] = {GpuArray: None}


def library_folders() -> list[Path]:
    """The folders with a GPU's libraries in the wheels that this interpreter can import."""
    nvidia = (Path(at, name, "lib") for at in sys.path for name in _NVIDIA_PACKAGES)
    amd = (Path(at, name, "lib") for at in sys.path for name in _AMD_PACKAGES)
    with_hip = [folder for folder in amd if any(folder.glob("libamdhip64.so*"))]
    return [folder for folder in nvidia if folder.is_dir()] + with_hip


def ordinal(device: object) -> int | None:
    """The number of the GPU that `device` names, or None for "cpu". "gpu" and "cuda" both mean
    a GPU of either vendor. With no number, that is PyTorch's current GPU, or else the first."""
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind == "cpu":
        return None
    if kind not in ("gpu", "cuda"):
        raise ValueError(device)
    if index:
        return int(index)
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def has_gpu_protocol(array: Any) -> bool:  # noqa: ANN401
    """Whether `array` says, by DLPack or `__cuda_array_interface__`, that it is on a GPU."""
    if type(array).__module__ == "numpy":
        return False
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(array, "__cuda_array_interface__")


def importer(like: Any) -> Callable[[GpuArray], Any] | None:  # noqa: ANN401
    """The `from_dlpack` of the library of `like`, if it has one."""
    kind = type(like)
    if kind not in _importers:
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(kind.__module__.partition(".")[0])
        _importers[kind] = getattr(library, "from_dlpack", None)
    return _importers[kind]
