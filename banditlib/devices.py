"""Mixed precision by capability, thread limits, CUDA graph capture and asynchronous copies."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

HAS_TRITON = find_spec("triton") is not None  # PyTorch for Windows and macOS comes without it
WARMUP_STEPS = 3


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager:
    if enabled and has_bfloat16(device):
        # CUDA graph capture does not support autocast's cache.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limits torch and the BLAS libraries."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _get_thread_pools().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(threads)


@cache  # finding them takes milliseconds
def _get_thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

    return ThreadpoolController()


class CapturedStep:
    """Runs a training step, optimiser included, as one CUDA graph. Its arguments are NumPy arrays or None.

    A graph fixes the argument shapes and the learning rate. Whenever they change, `WARMUP_STEPS` real steps
    run eagerly, so that libraries choose algorithms and allocate, and the next step is captured.
    """

    def __init__(self, step: Callable[..., Any], optimizer: torch.optim.Optimizer, device: torch.device):
        # The method's owner references this object. In a cycle, the graph's memory would outlive the run.
        self.step: Any = weakref.WeakMethod(step)
        self.optimizer, self.device = optimizer, device
        self.stream = torch.cuda.Stream(device)
        self.signature: tuple = ()  # assign () to discard the graph

    def __call__(self, *arrays: np.ndarray | None) -> Any:
        shapes = (None if array is None else (array.dtype, array.shape) for array in arrays)
        if (signature := (self.optimizer.param_groups[0]["lr"], *shapes)) != self.signature:
            self.signature, self.step_count = signature, 0
            self._allocate_inputs(arrays)
        self.step_count += 1
        with torch.cuda.device(self.device):
            staging = torch.empty(self.layout.itemsize, dtype=torch.uint8, pin_memory=True)
            staging.numpy().view(self.layout)[0] = tuple(array for array in arrays if array is not None)
            self.buffer.copy_(staging, non_blocking=True)
            if self.step_count <= WARMUP_STEPS:
                return self._run_eagerly()
            if self.step_count == WARMUP_STEPS + 1:
                self._capture()
            self.graph.replay()
        return self.outputs

    def _allocate_inputs(self, arrays: tuple[np.ndarray | None, ...]) -> None:
        """All arguments are views of one buffer, so that a step needs one transfer."""
        present = {str(index): array for index, array in enumerate(arrays) if array is not None}
        self.layout: Any = np.dtype([(name, a.dtype, a.shape) for name, a in present.items()], align=True)
        self.buffer = torch.empty(self.layout.itemsize, dtype=torch.uint8, device=self.device)
        self.inputs: list[torch.Tensor | None] = [None] * len(arrays)
        offsets: Any = self.layout.fields
        for name, array in present.items():
            field = self.buffer.narrow(0, offsets[name][1], array.nbytes)
            self.inputs[int(name)] = field.view(torch.from_numpy(array).dtype).view(array.shape)

    def _run_eagerly(self) -> Any:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            outputs = self.step()(*self.inputs)
        torch.cuda.synchronize()
        return outputs

    def _capture(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        gc.collect()  # freeing an unreachable graph during the capture would invalidate it
        self.optimizer.param_groups[0]["capturable"] = True  # Adam requires it here, and warns elsewhere
        with (
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch.cuda.graph(self.graph, stream=self.stream),
        ):
            self.outputs = self.step()(*self.inputs)
        self.optimizer.param_groups[0]["capturable"] = False


class AsyncLogitQueue:
    """Returns each batch's logits `lag` steps late, so that a GPU has its next step before the host waits."""

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self.queue: deque[tuple[np.ndarray, torch.Tensor, Any]] = deque()

    def read(self, indices: np.ndarray, logits: torch.Tensor) -> list[tuple[np.ndarray, torch.Tensor]]:
        copy = logits.to("cpu", non_blocking=True) if logits.is_cuda else logits
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        self.queue.append((indices, copy, copied))
        return self.drain(keep=self.lag)

    def drain(self, keep: int = 0) -> list[tuple[np.ndarray, torch.Tensor]]:
        ready = []
        while len(self.queue) > keep:
            indices, logits, copied = self.queue.popleft()
            if copied:
                copied.synchronize()
            ready.append((indices, logits))
        return ready
