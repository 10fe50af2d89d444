import pytest

from support.machines import GpuMachine


@pytest.fixture
def machine(tmp_path, cache_folder):
    with GpuMachine(tmp_path / "machine").active() as machine:
        yield machine
