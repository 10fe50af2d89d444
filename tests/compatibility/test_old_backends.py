"""The release's repositories of each backend are launched as they were, and give the same answers."""

import pytest

from compatibility.checks import assert_same_answers, assert_same_answers_up_to_near_ties
from compatibility.deployment import gpu_machine
from compatibility.pins.launch import launch_words
from compatibility.release import recorded
from specbuild import LocalClient
from specserve import Client
from support.commands import serving


@pytest.fixture(scope="module")
def machine(tmp_path_factory, stored):
    with gpu_machine(tmp_path_factory.mktemp("machine"), stored / "source") as machine:
        yield machine


def test_its_torch_repository_runs_in_process(stored):
    with LocalClient(stored / "repositories/torch") as client:
        assert_same_answers(client, "torch", draft_tokens=0)
        assert_same_answers(client, "torch", draft_tokens=3)


def test_its_cpu_repository_runs_in_process_on_todays_kernels(stored):
    assert_same_answers_up_to_near_ties(stored / "repositories/cpu")


@pytest.mark.parametrize("backend", recorded("launch"))
def test_its_launch_keeps_every_variable_and_flag(stored, machine, backend):
    then, now = recorded("launch")[backend], launch_words(stored / "repositories" / backend)
    assert [word for word in then if word not in now] == []
    assert [word for word in now if word in ("mpirun", "tritonserver")] == [
        word for word in then if word in ("mpirun", "tritonserver")
    ]


def test_its_tensorrt_engines_are_served(stored, machine):
    with serving(stored / "repositories/tensorrt") as server, Client(server.url) as client:
        assert_same_answers(client, "tensorrt", draft_tokens=3)
