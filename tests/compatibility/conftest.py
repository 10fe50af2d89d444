import pytest

from compatibility.release import unpack

pytest.register_assert_rewrite("compatibility.checks")


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The release's archive, unpacked. A test that would write there makes a copy first."""
    return unpack(tmp_path_factory.mktemp("release"))
