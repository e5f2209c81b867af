"""Measuring on this machine: what it is, how fast it multiplies, time and peak memory."""

import contextlib
import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")


def describe_machine() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cores, vectors = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    name = torch.cpu.get_capabilities().get("cpu_name") or "a CPU"
    return f"{cores} cores of {name} with {vectors}, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    _wait()
    start = time.perf_counter()
    work()
    _wait()
    return time.perf_counter() - start


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best floating-point operations a second, over ten large products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix) for _ in range(10))


def with_peak_memory(work: Callable[[], T]) -> tuple[T, int, int]:
    """The result, and the most bytes held beyond those at the start, on the host and the GPU."""
    gc.collect()
    if gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with contextlib.suppress(OSError):  # glibc keeps freed memory, which would hide new use
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        result, host = work(), max(*sizes, process.memory_info().rss) - sizes[0]
        return result, host, torch.cuda.max_memory_allocated() - before if gpu else 0
    finally:
        done.set()


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
