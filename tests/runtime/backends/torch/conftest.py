import dataclasses

import pytest


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """The interpreter spends a third of its time on overflow checks whose results it ignores."""
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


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
