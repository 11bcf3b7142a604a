"""The little that a rank asks of CUDA. Unless it says so, none of it waits for the GPU."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import torch

from ddpkernel.protocol.insights import Memory
from ddpkernel.rank.frames import start_service_thread

_C: Any = torch._C
_CUDA = torch.device("cuda")
_RELAXED_CAPTURE = 2
_thread = threading.local()


class StreamMark:
    """Stands in for the Work of a synchronous NCCL call, which has none."""

    def __init__(self) -> None:
        self._event = torch.Event(_CUDA)  # torch.cuda's own goes through much Python
        self._event.record()

    def is_completed(self) -> bool:
        return bool(self._event.query())


class Download:
    """Copies small tensors to the host, in the stream's order.

    Its pinned memory is used again and never freed, since on a GPU that has failed, freeing it
    ends the process.
    """

    _all: ClassVar[list[torch.Tensor]] = []
    _spare: ClassVar[dict[int, list[torch.Tensor]]] = {}  # by size

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._buffers: list[torch.Tensor] = []
        self._copies = [self._copy(tensor) if tensor.is_cuda else tensor for tensor in tensors]
        self.is_completed = StreamMark().is_completed

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        size = 1 << max(tensor.nbytes, 8).bit_length()
        if not self._spare.setdefault(size, []):
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._all.append(buffer)
            self._spare[size].append(buffer)
        self._buffers.append(self._spare[size].pop())
        view = self._buffers[-1][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        return view.copy_(tensor.detach(), non_blocking=True)

    def result(self) -> list[torch.Tensor]:
        return [copy.clone() for copy in self._copies]

    def __del__(self) -> None:
        for buffer in self._buffers:
            self._spare[len(buffer)].append(buffer)


class Health:
    """Knows of an error that outlasts the call, as a device-side assert does."""

    def __init__(self, device: torch.device) -> None:
        # Asking about a stream would void a graph that it is capturing.
        self._mark = StreamMark() if device.type == "cuda" else None
        self._error = ""

    def check(self) -> None:
        """Raises it."""
        if self._mark:
            self._mark.is_completed()

    def is_behind(self) -> bool:
        """Whether some of what was queued has not run, or has failed."""
        try:
            return self._mark is not None and (
                capturing() or not torch.cuda.current_stream().query()
            )
        except RuntimeError:
            return True

    def error(self) -> str:
        if not self._error:
            try:
                self.check()
            except RuntimeError as error:
                self._error = str(error).partition("\n")[0]
        return self._error


def memory(device: torch.device) -> Memory:
    module = torch.get_device_module(device.type)
    return Memory(module.memory_allocated(device), module.max_memory_allocated(device))


def free_cache(device: torch.device) -> None:
    """It waits for the GPU."""
    torch.get_device_module(device.type).empty_cache()


def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def capturing() -> bool:
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # the GPU has failed, and work on the CPU must not
        return False


def on_default_stream() -> bool:
    return not _C._cuda_getCurrentRawStream(_C._cuda_getDevice())


def prepare_thread(device: torch.device) -> None:
    # For the kernel's own threads, which would otherwise open a context on GPU 0.
    if device.type == "cpu" or getattr(_thread, "prepared", False):
        return
    _thread.prepared = True
    torch.get_device_module(device.type).set_device(device)
    if device.type != "cuda" or torch.version.hip:
        return
    # Or asking about an event here would void a CUDA graph that the cell is capturing.
    with contextlib.suppress(OSError, AttributeError):
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def abort_together(backends: list[Any], device: torch.device, seconds: float) -> bool:
    """Aborts NCCL backends at once, since one abort can wait for another. False if any hangs."""

    def abort(backend: Any) -> None:
        with contextlib.suppress(RuntimeError):  # a poisoned context; rebuilding will say so
            prepare_thread(device)
            backend.abort()

    threads = [start_service_thread("abort", partial(abort, backend)) for backend in backends]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)
