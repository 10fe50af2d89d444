import pytest

from compatibility.release import COMMITS, FIRST, unpack

pytest.register_assert_rewrite("compatibility.checks")


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Each release's archive, unpacked. A test that would write there makes a copy first."""
    return {version: unpack(tmp_path_factory.mktemp("release"), version) for version in COMMITS}


@pytest.fixture(scope="session")
def stored(releases):
    return releases[FIRST]
