"""The steps in docs/extending.md, followed on a copy of the source and run on a real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from specserve import Client
from support.commands import SPECSERVE, http, serving, write_recipe

ROOT = Path(__file__).parents[1]
NEW_BACKEND = {
    "serve/specserve/runtime/backends/counter/__init__.py": """
from ..record import USUAL_OPTIONS, Backend

BACKEND = Backend(
    "counter", "specserve:counter", ("none",), (*USUAL_OPTIONS, "stride"), device="cpu", needs=(),
    draft_methods=("lookup",), modules=("numpy",), in_process=True,
)
""",
    "serve/specserve/runtime/backends/counter/loading.py": """
import numpy as np
from ...engine.sampling import HostRunner

class Counter(HostRunner):
    kv_bytes_per_token = 1

    def forward(self, segments):
        one_hot = np.eye(self.vocab_size, dtype="f")
        return [one_hot[np.add(s.tokens[-s.logit_rows:], s.options.stride)] for s in segments]

def load_runner(folder, entry, slots):
    runner = Counter()
    runner.vocab_size, runner.max_seq_len, runner.slots = entry.vocab_size, entry.max_seq_len, slots
    return runner
""",
    "build/specbuild/backends/counter/__init__.py": "",
    "build/specbuild/backends/counter/support.py": "def refusals(model):\n    return []",
    "build/specbuild/backends/counter/builder.py": """
from ..unconverted import UnconvertedBuilder

class BUILDER(UnconvertedBuilder):
    def check(self, building):
        return []

    def settings(self, model):
        return {}
""",
}
ONE_LINE_EACH = {
    "backends/__init__.py": ("_NAMES = (", '_NAMES = ("counter", '),
    "api/options.py": (
        "    end_id: ",
        '    stride: int = _option(1, Whole(1, 9), "Count in these steps.")\n    end_id: ',
    ),
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in ("build", "serve", "model_repo"):
        shutil.copytree(ROOT / name, copy / name)
    for name, text in NEW_BACKEND.items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(text)
    for name, change in ONE_LINE_EACH.items():
        path = copy / "serve/specserve/runtime" / name
        path.write_text(path.read_text().replace(*change))
    return {**os.environ, "PYTHONPATH": f"{copy / 'build'}:{copy / 'serve'}"}


def run(environment, *arguments):
    return subprocess.run([*SPECSERVE, *map(str, arguments)], env=environment, capture_output=True, text=True)


def test_a_new_backend_serves_a_new_option_to_the_command_line_the_wire_and_the_gateway(
    environment, tmp_path, tiny_target
):
    recipe = write_recipe(tmp_path, tiny_target, backend="counter")
    with serving(recipe, "--openai-port", 0, env=environment) as server, Client(server.url) as client:
        assert "stride" in client.describe().options
        assert client.generate("a", max_tokens=3).text == "bcd"
        generate = ["generate", "a", "--raw", "--max-tokens", 3, "--url", server.url]
        assert run(environment, *generate, "--stride", 2).stdout == "ceg\n"

        def complete(**fields):
            body = {"prompt": "a", "max_tokens": 3, "temperature": 0, **fields}
            return json.loads(http(server.address("OpenAI"), "v1/completions", body)[1])

        assert complete(stride=3)["choices"][0]["text"] == "dgj"
        assert complete(stride=10)["error"]["message"] == "stride is 10, but must be a whole number from 1 to 9."
        refused = complete(min_tokens=1)["error"]
        assert (refused["param"], refused["code"]) == ("min_tokens", "unsupported_value")


def test_the_other_backends_refuse_the_new_option_by_name(environment, tiny_repository):
    refused = run(environment, "generate", "a", "--recipe", tiny_repository, "--stride", 2)
    assert "stride is 2, which the cpu backend cannot honour" in refused.stderr


def test_the_other_commands_follow_the_new_backends_record(environment, tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, tiny_target, backend="counter")
    assert "The counter backend runs no draft model" in run(environment, "check", recipe).stdout
    recipe = write_recipe(tmp_path, "org/model", backend="counter")
    deployed = run(environment, "deploy", "--no-plan", "--allow-anonymous", recipe).stdout
    assert "image: specserve:counter" in deployed
    assert "nvidia.com/gpu" not in deployed
