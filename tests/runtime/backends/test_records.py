"""The backends' records agree with the options' declarations, and with the build."""

from dataclasses import replace

import pytest

from specbuild.recipe import ModelSpec
from specbuild.recipe.trtllm_options import SCHEMES
from specserve import UnsupportedOption
from specserve.client import GenerateOptions
from specserve.runtime.api.options import OPTIONS, Options
from specserve.runtime.backends import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_a_record_names_only_options_keys_and_quantizations_that_exist(backend):
    assert set(backend.options) <= set(OPTIONS)
    assert set(backend.model_keys) <= set(ModelSpec.model_fields)
    assert backend.device != "gpu" or backend.quantizations == tuple(SCHEMES)


def test_an_option_outside_the_allow_list_is_refused_unless_it_has_its_default():
    backend = replace(BACKENDS["cpu"], options=("max_tokens",))
    backend.check_options(Options(max_tokens=5, top_k=0))
    with pytest.raises(UnsupportedOption, match="top_k is 3, which the cpu backend") as caught:
        backend.check_options(Options(top_k=3))
    assert caught.value.param == "top_k"


def test_every_option_has_a_type_hint_for_the_clients_users():
    assert set(GenerateOptions.__annotations__) == {*OPTIONS, "timeout"}


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_the_backends_that_run_our_loop_are_those_that_take_a_prediction(backend):
    assert ("prediction" in backend.options) == backend.plans_rounds
