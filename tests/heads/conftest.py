import pytest

from heads.loading import FIXTURES
from specserve.runtime.backends.torch.runner import TorchRunner
from support.transformers_models import load


@pytest.fixture(scope="session")
def tapped() -> TorchRunner:
    """The fixtures' target, keeping the input of every layer and of its final norm."""
    return load(FIXTURES / "target", slots=4, taps=range(9))
