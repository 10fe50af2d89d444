import pytest

from support.commands import build_repository


@pytest.fixture(scope="session")
def tiny_repository(tmp_path_factory, tiny_target, tiny_draft):
    limits = {"max_seq_len": 32768, "max_batch_size": 4}
    return build_repository(tmp_path_factory.mktemp("tiny"), tiny_target, tiny_draft, limits=limits)
