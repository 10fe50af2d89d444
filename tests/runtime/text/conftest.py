import functools

import pytest

from specserve.runtime.text.tokenizer import Tokenizer
from support.templates import write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The tokenizer of a family in `support/templates.py`, by its name."""
    return functools.cache(lambda name: Tokenizer(write_family(tmp_path_factory.mktemp("family"), name)))
