"""Compares what `check` believes of vLLM with the real one's registry."""

from pathlib import Path

import pytest

from specbuild.backends.vllm import catalog
from support.vllm import needs_vllm, run_in_vllm

pytestmark = needs_vllm


@pytest.fixture(scope="module")
def real():
    return run_in_vllm(Path(__file__).with_name("survey.py"))


def test_architectures(real):
    # These do not import without a GPU. The second is only in Mistral's own format, which we do not read.
    assert list(real["unread"]) == ["Dots3NoteForCausalLM", "MistralLarge4ForCausalLM"]
    ours = {name: features for name, features in catalog.architectures().items() if name != "Dots3NoteForCausalLM"}
    assert ours == real["architectures"]


def test_families_with_mtp(real):
    assert sorted(catalog.WITH_MTP) == real["mtp"]


def test_quantizations(real):
    names = {"auto-round": "inc"}
    assert {
        name: real["quantizations"][names.get(name, name)] for name in catalog.QUANTIZATIONS
    } == catalog.QUANTIZATIONS
    assert real["modelopt"] == catalog.MODELOPT_ALGORITHMS


def test_families_without_float16(real):
    assert sorted(catalog.WITHOUT_FLOAT16) == sorted(real["no_float16"])
