"""Clean environments outside the checkout: a wheel that follows the README, a git URL, and the GPU image's pins."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specserve import Client
from support.commands import build_repository, serving
from support.machines import GpuMachine

ROOT = Path(__file__).parents[1]
IMAGE_PINS = ["numpy<2", "transformers==4.57.3", "pydantic==2.10.6", "protobuf>=6.33.5,<7", "jinja2"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def environment(folder, python, *requirements):
    run(python, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", *requirements)
    return folder / "bin/python"


def has(python, module):
    return "True" in run(python, "-I", "-c", f"import importlib.util as u; print(bool(u.find_spec({module!r})))")


def test_the_readme_works_as_written_from_a_wheel_without_torch(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # the wheel is built from the sdist
    (wheel,) = tmp_path.glob("*.whl")
    python = environment(tmp_path / "venv", sys.executable, "-c", ROOT / "scripts/constraints.txt", f"{wheel}[cpu]")
    assert not has(python, "torch")

    readme = (ROOT / "README.md").read_text().replace("1.7B-Instruct", "135M-Instruct")
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    lines = re.search(r"```sh\n(pip install .*?)```", readme, re.S)[1].splitlines()
    install, build, serve, generate = (shlex.split(line, comments=True) for line in lines)
    assert install == ["pip", "install", ".[cpu]"]
    specserve = tmp_path / "venv/bin" / build[0]
    run(specserve, *build[1:], cwd=tmp_path)
    assert serve[1] == "serve"
    with serving(*serve[2:], command=[specserve], cwd=tmp_path) as server:
        assert "Paris" in run(specserve, *generate[1:], "--url", server.url, cwd=tmp_path)
        example = re.search(r"```python\n(.*?)```", readme, re.S)[1].replace("127.0.0.1:8001", server.url)
        assert "Paris" in run(python, "-c", example, cwd=tmp_path)


def test_a_git_url_gives_a_light_client_and_with_cpu_a_server(tmp_path, tiny_repository, tiny_target):
    source = tmp_path / "source"
    for name in ("build", "serve", "model_repo"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm test",
    ):
        run("git", *command.split(), cwd=source)
    pins, specserve = ["-c", ROOT / "scripts/constraints.txt"], tmp_path / "venv/bin/specserve"
    url = source.as_uri().replace("file://", "git+file://localhost")  # older pips want a host after `name @`
    python = environment(tmp_path / "venv", sys.executable, *pins, url)
    assert not any(has(python, module) for module in ("torch", "transformers", "onnxruntime"))
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/spec*/py.typed"))) == 2
    assert "generate" in run(specserve, "--help", cwd=tmp_path)
    with serving(tiny_repository) as server:
        expected = run(specserve, "generate", "Hi", "--max-tokens", "9", "--url", server.url, cwd=tmp_path)

    environment(tmp_path / "venv", sys.executable, *pins, f"specserve[cpu] @ {url}")
    with serving("--target", tiny_target, command=[specserve], cwd=tmp_path) as server:
        assert run(specserve, "generate", "Hi", "--max-tokens", "9", "--url", server.url, cwd=tmp_path) == expected


def test_the_runtime_works_under_the_gpu_images_pins_without_our_package(tmp_path, tiny_target, tiny_draft):
    found = subprocess.run(
        ["bash", "-c", f"source {shlex.quote(str(ROOT))}/scripts/setup.sh; find_python 3.12"],
        capture_output=True,
        text=True,
    )
    if found.returncode:
        pytest.skip("needs Python 3.12 with a shared libpython")
    tools = ["nvidia-pytriton==0.7.0", "onnxruntime", "pytest", "pytest-timeout", "hypothesis", "scipy"]
    python = environment(tmp_path / "image", found.stdout.strip(), *IMAGE_PINS, *tools)
    assert not has(python, "specserve")
    assert not has(python, "torch")
    source = {**os.environ, "PYTHONPATH": str(ROOT / "serve")}
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/runtime", cwd=ROOT, env=source)

    with GpuMachine(tmp_path / "machine").active() as machine:
        repository = build_repository(tmp_path, tiny_target, tiny_draft, backend="tensorrt")
        # Make the machine's tritonserver the one in that environment, on its Python.
        shutil.rmtree(machine.folder / "backends/python")
        script = (
            f"from pathlib import Path; import support.machines as m; m.install_triton(Path({str(machine.folder)!r}))"
        )
        run(python, "-c", script, env={**source, "PYTHONPATH": f"{ROOT / 'serve'}:{ROOT / 'tests'}"})
        with serving(repository) as server, Client(server.url) as client:
            assert all("libpython3.12" in str(stub.memory_maps()) for stub in server.descendants()[2:])
            chat = [{"role": "user", "content": "Hello"}]
            plain, speculative = (client.generate(chat, max_tokens=20, draft_tokens=length) for length in (0, 3))
    assert speculative.text == plain.text
    assert speculative.speculation.accepted
