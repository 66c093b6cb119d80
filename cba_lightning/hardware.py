"""The device and precision of a run, and moving host-made choices onto that device."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from cba_lightning.errors import UserError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise UserError(f"device={name}: PyTorch sees no such GPU. Use device=auto.")
    return torch.device("cuda", index)


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    return "bf16" if has_native_bf16(device) else "fp32"


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"CPU ({platform.machine()}, {capability}, {torch.get_num_threads()} threads)"


def keep_freed_memory() -> None:
    """By default glibc hands each activation back to the kernel, and faults it in next step.

    This cannot be undone, so it is for programs that own their process.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Count peak memory afresh, and afterwards restore the flags that a run or Lightning sets."""
    search = torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            torch.backends.cudnn.benchmark = True
        elif platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = search
            if deterministic != torch.are_deterministic_algorithms_enabled():  # Slow to set.
                torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch's allocator and oneDNN raise a plain RuntimeError."""
    said = any(words in str(error) for words in ("can't allocate memory", "std::bad_alloc"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def peak_memory_mb(device: torch.device) -> float:
    """Peak tensor memory on a GPU; peak resident memory of the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return 0.0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)
