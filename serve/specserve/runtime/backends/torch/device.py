"""All that the kernels' callers ask of CUDA: copies that do not wait, graphs, timing, and the one wait.

With TRITON_INTERPRET=1, Triton runs kernels on the CPU with numpy. That is far too slow to serve, but it is how the
kernels are tested without a GPU.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import torch

_ALIGNMENT = 16  # elements; Triton compiles a kernel again for a pointer that is aligned differently


class Mirror:
    """Named arrays that exist on the host and on the device. They share one buffer, so one copy moves them all.

    A copy reads the host's arrays at some time before the next wait, so they must not change until then.
    """

    def __init__(self, place: Any, dtype: Any, shapes: dict[str, tuple[int, ...]]) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        starts = list(accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))
        self._host = torch.zeros(starts[-1], dtype=dtype, pin_memory=place.type == "cuda")
        self._device = torch.zeros(starts[-1], dtype=dtype, device=place)
        self.on_host: dict[str, Any] = {}  # numpy's arrays
        self.on_device: dict[str, Any] = {}
        for (name, shape), start, size in zip(shapes.items(), starts, sizes, strict=False):
            self.on_host[name] = self._host[start : start + size].view(shape).numpy()
            self.on_device[name] = self._device[start : start + size].view(shape)

    def send(self, count: int | None = None) -> None:
        """Start copying the buffer to the device, or only its first `count` elements."""
        source, destination = (
            (self._host, self._device) if count is None else (self._host[:count], self._device[:count])
        )
        destination.copy_(source, non_blocking=True)

    def fetch(self) -> None:
        self._host.copy_(self._device, non_blocking=True)


class Device:
    """Triton's interpreter, in which everything happens at once."""

    def __init__(self, place: Any) -> None:
        self.place = place
        self._marks = [0.0, 0.0]

    def integers(self, *shape: int) -> Any:
        return torch.zeros(shape, dtype=torch.int32, device=self.place)

    def mirror(self, dtype: Any = torch.int32, **shapes: tuple[int, ...]) -> Mirror:
        return Mirror(self.place, dtype, shapes)

    def current(self) -> AbstractContextManager[Any]:
        """Triton launches on the thread's current device, wherever a kernel's tensors are."""
        return nullcontext()

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return what repeats the kernels that `launch` launches. They must all be compiled already."""
        return launch

    def mark(self, number: int) -> None:
        """Note when the work so far has ended, as mark 0 or 1."""
        self._marks[number] = time.perf_counter()

    def seconds_between_marks(self) -> float:
        """This is known only after a wait."""
        return self._marks[1] - self._marks[0]

    def is_busy(self) -> bool:
        return False

    def wait(self) -> None:
        """Return when all the work so far has ended. Other threads run meanwhile."""


class CudaDevice(Device):
    def __init__(self, place: Any) -> None:
        super().__init__(place)
        self._stream, self._recording_stream = torch.cuda.default_stream(place), torch.cuda.Stream(place)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def current(self) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = torch.cuda.device(self.place.index)
        return guard

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call on any other thread of the server would spoil the capture.
        with torch.cuda.graph(graph, stream=self._recording_stream, capture_error_mode="thread_local"):
            launch()
        replay: Callable[[], None] = graph.replay
        return replay

    def mark(self, number: int) -> None:
        self._events[number].record(self._stream)

    def seconds_between_marks(self) -> float:
        return float(self._events[0].elapsed_time(self._events[1])) / 1000

    def is_busy(self) -> bool:
        return not self._stream.query()

    def wait(self) -> None:
        self._stream.synchronize()


def device_for(place: Any) -> Device:
    return CudaDevice(place) if place.type == "cuda" else Device(place)
