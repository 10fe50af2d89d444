import dataclasses

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """The interpreter spends a third of its time on overflow checks whose results it ignores."""
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def _rows_are_summed_alike(monkeypatch):
    """The interpreter's dot is NumPy's, which with AVX2 rounds a row by its place in the tile. Doubles hide that."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def dot(left, right, total, *_):
        product = np.matmul(left.data, right.data, dtype=np.float64).astype(total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)


@pytest.fixture
def cuda(monkeypatch):
    """The runners use their CUDA code. Without a GPU that is on a stand-in, which is returned, and in small passes."""
    from specserve.runtime.backends.torch import device, loading, runner
    from specserve.runtime.backends.torch.fast import runner as fast
    from support import decoders

    if decoders.ON_GPU:
        return None
    from standins.cuda import Cuda

    for module in (loading, runner, decoders):
        monkeypatch.setattr(module, "device_for", device.CudaDevice)
    monkeypatch.setattr(fast, "MAX_ROWS", 8)
    return Cuda(monkeypatch)
