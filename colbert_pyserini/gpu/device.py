"""Selecting a usable GPU, without importing torch on a machine that has none."""

import ctypes
import os
import re
from functools import cache

from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.gpu.checks import run_check

_MIN_TRITON_CAPABILITY = (8, 0)  # For a T4, Triton uses no tensor cores and spills registers.
_failed_devices: set[str] = set()


def resolve_device(device: str) -> str:
    """Return the usable device for `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` falls back to the CPU.

    Raises:
        InputError: `device` is none of those.
        SetupError: The requested GPU is missing or unusable.
    """
    name = str(device).strip().lower()
    if name == "cpu":
        return name
    if name == "auto":
        return "cuda" if count_gpus() and _is_usable("cuda", "the CPU") else "cpu"
    match = re.fullmatch(r"cuda(?::(\d{1,9}))?", name)
    if not match:
        raise InputError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if int(match[1] or 0) >= count_gpus():
        raise SetupError(
            f"device={name!r} was requested, but torch finds {count_gpus()} GPU(s). "
            "Use device auto or cpu, or install an NVIDIA driver and a CUDA build of torch."
        )
    _is_usable(name, None)
    return name


def get_cpu_fallback(device: str) -> str | None:
    """Return the description of the fallback for when nothing works on the GPU: None unless `device` is `auto`."""
    return "the CPU" if str(device).strip().lower() == "auto" else None


@cache
def count_gpus() -> int:
    """Return the number of GPUs that torch can use."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0  # Without a driver, skip importing torch, which takes seconds.
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _is_usable(device: str, fallback: str | None) -> bool:
    """Test `device`. Success is not cached, since one bad kernel can make a GPU unusable. A failure is logged once."""
    if fallback and device in _failed_devices:
        return False
    if not (is_usable := run_check(f"The GPU {device}", lambda: _run_test_matmul(device), fallback=fallback)):
        _failed_devices.add(device)
    return is_usable


def _run_test_matmul(device: str) -> None:
    """Raise if the GPU is out of memory, is in exclusive use by another process, or is unsupported by torch."""
    import torch

    ones = torch.ones(8, 8, device=device)
    if (ones @ ones).sum().item() != 8**3:
        raise ArithmeticError("it cannot multiply two small matrices")


def get_capability(device: str) -> tuple[int, int]:
    """Return the GPU's compute capability as (major, minor)."""
    import torch

    return torch.cuda.get_device_capability(device)


def supports_triton(device: str) -> bool:
    """Return whether Triton's kernels are worth trying on `device`. On torch's CPU device, tests interpret them."""
    return device == "cpu" or get_capability(device) >= _MIN_TRITON_CAPABILITY


def describe_gpus() -> list[str]:
    """Return each GPU's name, architecture, memory size and CUDA version."""
    if not count_gpus():
        return []
    import torch

    return [
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        for gpu in map(torch.cuda.get_device_properties, range(count_gpus()))
    ]


def make_current(device: str) -> None:
    """Set the calling thread's current GPU, for libraries that take no device argument."""
    import torch

    torch.cuda.set_device(device)
