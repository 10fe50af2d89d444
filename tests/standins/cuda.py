"""CUDA's graphs, events and streams for Triton's interpreter, under the names and signatures that torch has for them.

It keeps the rules of PyTorch's notes on CUDA graphs. A capture runs nothing, and a replay launches the captured
kernels again with the same grids and arguments. So a value that the host put into a launch is frozen. It is stricter
than CUDA in one way: it refuses any tensor operation in a capture, apart from views.
"""

import inspect
import time
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

_launch = GridExecutor.__call__  # An executor is a kernel with its grid.


class Cuda:
    def __init__(self, monkeypatch):
        self.calls = Counter()
        self._captured = None  # the launches of the capture that is under way
        self._loaded = set()
        self._events = []  # that have been recorded since the last wait
        self._polls = 0  # until the stream is idle
        cuda = self

        class Graph:
            def __init__(self):
                self.launches = None

            def replay(self):
                assert self.launches is not None, "Called CUDAGraph::replay without a preceding successful capture."
                cuda.calls["replay"] += 1
                cuda._polls = 2
                for kernel, arguments, options in self.launches:
                    _launch(kernel, *arguments, **options)

        class Stream:
            def __init__(self, device=None, is_default=False):
                self.is_default = is_default

            def query(self):
                cuda._polls -= 1
                if cuda._polls == 0:
                    self.synchronize()
                return cuda._polls <= 0

            def synchronize(self):
                assert cuda._captured is None, "operation not permitted when stream is capturing"
                cuda.calls["wait"] += 1
                cuda._events, cuda._polls = [], 0

        class Event:
            def __init__(self, enable_timing=False):
                self.is_timed, self.time = enable_timing, None

            def record(self, stream=None):
                self.time = time.perf_counter()
                cuda._events.append(self)

            def elapsed_time(self, end_event):
                assert self.is_timed, "Both events must be created with argument 'enable_timing=True'."
                assert end_event not in cuda._events, "CUDA error: device not ready"
                return 1000 * (end_event.time - self.time)

        def launch(kernel, *arguments, **options):
            if self._captured is None:
                self._loaded.add(kernel.fn)
                return _launch(kernel, *arguments, **options)
            assert kernel.fn in self._loaded, "A kernel was loaded during a capture."
            return self._captured.append((kernel, arguments, options))

        monkeypatch.setattr(GridExecutor, "__call__", launch)
        standins = {
            "CUDAGraph": Graph,
            "graph": self._capture,
            "Stream": Stream,
            "default_stream": lambda device: Stream(is_default=True),
            "Event": Event,
            "device": lambda device: nullcontext(),
        }
        for name, standin in standins.items():
            monkeypatch.setattr(torch.cuda, name, _called_like(getattr(torch.cuda, name), standin))

    @contextmanager
    def _capture(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        assert not (stream and stream.is_default), "CUDA graphs must be captured on a non-default stream."
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        self.calls["capture"] += 1
        self._captured = []
        try:
            with _OnlyViews():
                yield
            cuda_graph.launches = self._captured
        finally:
            self._captured = None


class _OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.is_view, f"{operation} would allocate or compute outside the captured kernels."
        return operation(*arguments, **options or {})


def _called_like(real, standin):
    def call(*arguments, **options):
        inspect.signature(real).bind(*arguments, **options)
        return standin(*arguments, **options)

    return call
