"""Asynchronous execution on a CUDA stream. On torch's CPU device the same calls are synchronous."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import numpy as np
import torch

from colbert_pyserini.errors import SetupError


class GPUMemoryError(SetupError, MemoryError):
    """An allocation did not fit in the GPU's free memory."""


class Stream:
    """A CUDA stream with a reentrant lock, so that threads can share it. Work runs in the order it was queued."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_cuda = device.type == "cuda"
        self._lock, self._depth = threading.RLock(), 0
        self._device_guard = torch.cuda.device(device.index if self.is_cuda else -1)
        # torch allocates streams from a small pool for each priority. Few other users take high-priority ones.
        self._cuda_stream = torch.cuda.Stream(device, priority=-1) if self.is_cuda else None
        # Freeing pinned memory records an event on the main stream, from any thread. A graph must not capture that.
        self.capture_stream = torch.cuda.Stream(device, priority=-1) if self.is_cuda else None
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __enter__(self) -> None:
        """Lock the stream and make it current for the calling thread, which suffices for copies and graph replays."""
        self._lock.acquire()
        if self._cuda_stream is not None and not self._depth:
            try:
                # Exiting a stream restores the previous device, which would create a CUDA context on an unused GPU.
                self._device_guard.__enter__()
                self._cuda_stream.__enter__()  # Several times faster than `torch.cuda.stream`, but not reentrant.
            except BaseException:
                self._lock.release()
                raise
        self._depth += 1

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        try:
            if self._cuda_stream is not None and not self._depth:
                self._cuda_stream.__exit__(None, None, None)
                self._device_guard.__exit__(None, None, None)
        finally:
            self._lock.release()
        if isinstance(error, torch.OutOfMemoryError):
            raise GPUMemoryError(f"{self.device} is out of memory. Free GPU memory, or use device cpu.") from error

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Enter the stream for computation, with the caller's inference mode and autocast disabled."""
        with self, torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            yield

    def synchronize(self) -> None:
        """Block, without spinning, until the work queued so far is complete."""
        if self._cuda_stream is not None:
            self._cuda_stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def get_free_bytes(self) -> float:
        """Return the device's free memory, including what torch has cached. It is infinite for the CPU device."""
        if not self.is_cuda:
            return float("inf")
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def record_use(self, tensor: torch.Tensor) -> None:
        """Prevent reuse of `tensor`'s memory, allocated on another stream, while work queued here may read it."""
        if self._cuda_stream is not None:
            tensor.record_stream(self._cuda_stream)

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
        """Return an empty tensor in pinned host memory, which torch reuses only after copies from it are complete."""
        return torch.empty(shape, dtype=to_torch_dtype(dtype), device="cpu", pin_memory=self.is_cuda)

    def copy_to_pinned(self, array: np.ndarray) -> torch.Tensor:
        """Return a copy of `array` in pinned host memory."""
        host = self.allocate_pinned(array.shape, array.dtype)
        host.numpy()[...] = array
        return host

    def send(self, array: np.ndarray) -> torch.Tensor:
        """Queue a copy of `array` to the device, from within the stream, and return the device tensor."""
        return self.copy_to_pinned(array).to(self.device, non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy to the host, from within the stream. Return a function that waits for it, in any thread."""
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.is_cuda)
        host.copy_(tensor, non_blocking=True)
        copy_event = None if self._cuda_stream is None else self._cuda_stream.record_event()

        def wait() -> np.ndarray:
            if copy_event is not None:
                copy_event.synchronize()
            return host.numpy().copy()  # Pinned memory is scarce, so the caller must not retain it.

        return wait


@cache
def to_torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Return the torch type that corresponds to a NumPy type."""
    return getattr(torch, dtype.name)


def open_stream(device: str, purpose: str) -> Stream:
    """Return the process's stream for `purpose` on `device`. Work for one purpose does not wait for another's."""
    torch_device = torch.device(device)
    if torch_device.type == "cuda" and torch_device.index is None:
        torch_device = torch.device("cuda", torch.cuda.current_device())
    return _get_stream(torch_device, purpose)


@cache
def _get_stream(device: torch.device, purpose: str) -> Stream:
    return Stream(device)
