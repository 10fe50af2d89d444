"""The public names, and what importing them costs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import specserve
from support.commands import cli, write_recipe

HEAVY = ["numpy", "grpc", "tritonclient", "pydantic", "rich", "yaml", "tokenizers", "transformers", "onnx"]
HEAVY += ["prompt_toolkit"]


def test_every_exported_name_is_a_class():
    assert all(isinstance(getattr(specserve, name), type) for name in specserve.__all__)


@pytest.mark.parametrize(
    "code", ["import specserve", "from specserve.cli.root import main; main(['--help'], standalone_mode=False)"]
)
def test_importing_and_help_load_nothing_heavy(code):
    check = f"{code}\nimport sys; assert not set({HEAVY}) & set(sys.modules), set({HEAVY}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_client_loads_only_itself_and_the_api():
    code = "from specserve import AsyncClient, Client; Client().close(); AsyncClient(); import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "click" not in loaded
    ours = {name for name in loaded if name.startswith(("specserve.", "specbuild"))}
    assert "specserve.client" in ours
    others = {name for name in ours if not name.startswith(("specserve.client", "specserve.runtime.api"))}
    assert others == {"specserve.runtime"}


@pytest.mark.parametrize("module", ["ziglang", "tokenizers"])
def test_a_missing_extra_says_what_to_install(tmp_path, tiny_target, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    message = cli("build", write_recipe(tmp_path, tiny_target), "--out", tmp_path / "out", status=1).stderr
    assert 'pip install ".[cpu]"' in message


def test_the_shell_completes_commands_and_options():
    script = cli("completion", "bash").stdout + "COMP_WORDS=(specserve $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); "
    script += '_specserve_completion specserve; echo "${COMPREPLY[@]}"'
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for typed, offered in (("ch", "check chat"), ("serve --open", "--openai-port")):
        assert (
            subprocess.check_output(["bash", "-c", script, "bash", typed], env=environment, text=True).strip()
            == offered
        )
