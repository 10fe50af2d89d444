"""Clean environments outside the checkout: a wheel that follows the README, a git URL, and the GPU images."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from specserve import Client
from support import vllm
from support.commands import FREE_PORTS, build_repository, serving, write_recipe
from support.images import python_commands
from support.machines import GpuMachine

ROOT = Path(__file__).parents[1]
# What tritonserver:26.07-trtllm-python-py3 most likely holds: the pins of Triton's OpenAI frontend and of
# TensorRT-LLM 1.2.1, and the protobuf that their requirements resolved to at the time.
IMAGE_PINS = [
    "numpy<2",
    "transformers==4.57.3",
    "protobuf==7.35.0",
    "openai==1.107.3",
    "httpx==0.27.2",
    "fastapi==0.121.2",
    "scipy==1.16.3",
    "jinja2",
    "ml_dtypes",
    "sentencepiece",
    "nvidia-ml-py>=13",
    "llguidance==0.7.29",
    "jsonschema",
]

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # the wheel is built from the sdist
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The next two tests share it, because unpacking the [cpu] extra is slow. The first needs it to be empty."""
    return tmp_path_factory.mktemp("shared") / "venv"


def test_a_git_url_gives_a_light_client_and_with_cpu_a_server(tmp_path, tiny_repository, tiny_target, venv):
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
    pins, specserve = ["-c", ROOT / "scripts/constraints.txt"], venv / "bin/specserve"
    url = source.as_uri().replace("file://", "git+file://localhost")  # older pips want a host after `name @`
    python = environment(venv, sys.executable, *pins, url)
    assert not any(has(python, module) for module in ("torch", "transformers", "ziglang"))
    assert len(list(venv.glob("lib/*/site-packages/spec*/py.typed"))) == 2
    assert "generate" in run(specserve, "--help", cwd=tmp_path)
    report = subprocess.run([specserve, "doctor", "--json"], capture_output=True, text=True, cwd=tmp_path).stdout
    assert json.loads(report)["advice"].endswith('pip install ".[cpu]"')
    with serving(tiny_repository) as server:
        expected = run(specserve, "generate", "Hi", "--max-tokens", "9", "--url", server.url, cwd=tmp_path)

    environment(venv, sys.executable, *pins, f"specserve[cpu] @ {url}")
    with serving("--target", tiny_target, command=[specserve], cwd=tmp_path) as server:
        assert run(specserve, "generate", "Hi", "--max-tokens", "9", "--url", server.url, cwd=tmp_path) == expected


def test_the_readme_works_as_written_from_a_wheel_without_torch(tmp_path, wheel, venv):
    environment(venv, sys.executable, "--force-reinstall", "--no-deps", wheel)
    python = environment(venv, sys.executable, "-c", ROOT / "scripts/constraints.txt", f"{wheel}[cpu]")
    assert not has(python, "torch")

    readme = (ROOT / "README.md").read_text().split("## Quick start")[1].replace("1.7B-Instruct", "135M-Instruct")
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    lines = re.search(r"```sh\n(pip install .*?)```", readme, re.S)[1].splitlines()
    install, build, serve, generate = (shlex.split(line, comments=True) for line in lines)
    assert install == ["pip", "install", ".[cpu]"]
    specserve = venv / "bin" / build[0]
    run(specserve, *build[1:], cwd=tmp_path)
    assert serve[1] == "serve"
    with serving(*serve[2:], command=[specserve], cwd=tmp_path) as server:
        assert "Paris" in run(specserve, *generate[1:], "--url", server.url, cwd=tmp_path)
        example = re.search(r"```python\n(.*?)```", readme, re.S)[1].replace("127.0.0.1:8001", server.url)
        assert "Paris" in run(python, "-c", example, cwd=tmp_path)


@pytest.fixture(scope="module")
def python312():
    found = subprocess.run(
        ["bash", "-c", f"source {shlex.quote(str(ROOT))}/scripts/setup.sh; find_python 3.12"],
        capture_output=True,
        text=True,
    )
    if found.returncode:
        pytest.skip("needs Python 3.12 with a shared libpython")
    return found.stdout.strip()


@pytest.mark.skipif(not Path(vllm.PYTHON).exists(), reason="scripts/test --full installs vLLM")
def test_the_dockerfiles_commands_serve_vllm_from_an_environment_without_it(python312, wheel, tmp_path, tiny_target):
    commands = python_commands("vllm").replace("python3.12 ", '"$PYTHON" ').replace("/opt/specserve", "venv")
    commands = commands.replace("/tmp/wheel", "$WHEELS").replace("/tmp/constraints.txt", '"$PINS"')
    inside = vllm.environment(PYTHONPATH=str(ROOT / "tests/vllm_plugin"), PIP_COMPILE="0")
    paths = {"PYTHON": python312, "WHEELS": str(wheel.parent), "PINS": str(ROOT / "scripts/constraints.txt")}
    run("sh", "-c", commands, cwd=tmp_path, env=inside | paths)
    assert not any(has(tmp_path / "venv/bin/python", module) for module in ("torch", "vllm"))

    specserve = tmp_path / "specserve"  # The image links the command into /usr/local/bin.
    specserve.symlink_to(tmp_path / "venv/bin/specserve")
    target, limits = {"model": str(tiny_target), "dtype": "float32"}, {"max_seq_len": 128, "max_num_tokens": 128}
    recipe = write_recipe(tmp_path, target, backend="vllm", engine_args=vllm.ON_CPU, limits=limits)
    with serving(recipe, command=[specserve], env=inside) as server, Client(server.url) as client:
        assert client.generate("Hello", max_tokens=3, end_id=-1).usage.completion_tokens == 3


@pytest.fixture(scope="module")
def image(tmp_path_factory, python312):
    """The Python of an environment like NVIDIA's stock image. Only the last test here installs into it."""
    folder, tools = tmp_path_factory.mktemp("image"), ["pip", "pytest", "pytest-timeout", "hypothesis", "jsonschema"]
    python = environment(folder / "venv", python312, *IMAGE_PINS, *tools)
    # Only its tritonserver is wanted. The real image has neither this package nor the tritonclient that it needs.
    # So they and the launcher's other imports lie apart, where only the script that unpacks Triton sees them.
    launcher = ["tritonclient", "grpcio", "protobuf", "python-rapidjson", "ml_dtypes", "psutil", "click"]
    apart = ["--no-compile", "--no-deps", "-c", ROOT / "scripts/constraints.txt", "-t", folder / "triton"]
    run(python, "-m", "pip", "install", *apart, "nvidia-pytriton==0.7.0", *launcher)
    return python


@pytest.fixture
def machine(tmp_path, image):
    """A machine whose tritonserver runs on the image's Python."""
    with GpuMachine(tmp_path / "machine").active() as machine:
        shutil.rmtree(machine.folder / "backends/python")
        script = (
            f"from pathlib import Path; import support.machines as m; m.install_triton(Path({str(machine.folder)!r}))"
        )
        path = f"{ROOT / 'serve'}:{ROOT / 'tests'}:{image.parents[2] / 'triton'}"
        run(image, "-c", script, env={**os.environ, "PYTHONPATH": path})
        yield machine


def test_the_runtimes_own_tests_pass_under_the_gpu_images_pins(image):
    source = {**os.environ, "PYTHONPATH": str(ROOT / "serve")}
    # The long tests of the loop and the policy are left out; those of grammars run the same code. So are the
    # in-process engine and trees, which neither backend of that image has.
    unused = ["engine", *(f"speculation/test_{name}.py" for name in ("loop", "planner", "growth", "trees"))]
    chosen = ["tests/runtime", *(f"--ignore=tests/runtime/{name}" for name in unused)]
    # Of the backends' tests, only the watchdog's can run without the build.
    others = [path for path in ROOT.glob("tests/runtime/backends/**/test_*.py") if path.stem != "test_watchdog"]
    chosen += [f"--ignore={path}" for path in (*others, ROOT / "tests/runtime/backends/llmapi")]
    assert " passed" in run(image, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, cwd=ROOT, env=source)


def test_engines_are_served_in_the_stock_image_without_our_package(image, machine, tmp_path, tiny_target, tiny_draft):
    assert not any(has(image, module) for module in ("specserve", "tritonclient", "torch"))
    repository = build_repository(tmp_path, tiny_target, tiny_draft, backend="tensorrt")
    with serving(repository) as server, Client(server.url) as client:
        assert all("libpython3.12" in str(stub.memory_maps()) for stub in server.descendants()[2:])
        chat = [{"role": "user", "content": "Hello"}]
        plain, speculative = (client.generate(chat, max_tokens=20, draft_tokens=length) for length in (0, 3))
    assert speculative.text == plain.text
    assert speculative.speculation.accepted


def test_the_dockerfiles_commands_make_the_stock_image_serve_llmapi(image, machine, wheel, tmp_path, tiny_target):
    repository = build_repository(tmp_path, tiny_target, backend="llmapi")
    # Started from outside, our checks see another environment, and the model itself fails as it would by hand.
    with serving(repository, wait=False) as server:
        assert server.process.wait(120) == 1
        assert "cannot import name 'PartReasoningText'" in server.stderr

    def versions():
        return dict(
            line.lower().split("==") for line in run(image, "-I", "-m", "pip", "list", "--format=freeze").split()
        )

    before = versions()
    inside = {**os.environ, "PATH": f"{image.parent}:{os.environ['PATH']}", "PIP_COMPILE": "0"}
    commands = python_commands("llmapi").replace("/tmp/wheel", "$WHEELS").replace("/tmp/constraints", "constraints")
    run("sh", "-c", commands, cwd=tmp_path, env=inside | {"WHEELS": str(wheel.parent), "PYTHONPATH": ""})
    after = versions()
    assert {name for name in before if after[name] != before[name]} <= {
        "protobuf",
        "openai",
        "sentencepiece",
        "ml_dtypes",
    }
    assert Version(after["protobuf"]) >= Version("6.33.5")  # for TensorRT-LLM. `doctor` checks it for tritonclient.

    specserve = image.parent / "specserve"
    report = json.loads(run(specserve, "doctor", "--json", "--backend", "llmapi"))
    assert report["facts"]["protobuf"]["ok"]
    with serving(repository, command=[specserve]) as server, Client(server.url) as client:
        assert all("libpython3.12" in str(stub.memory_maps()) for stub in server.descendants()[2:3])
        assert client.generate("Hello", max_tokens=5, end_id=-1).usage.completion_tokens == 5

    machine.declare("openai", before["openai"])
    refused = subprocess.run([specserve, "serve", repository, *FREE_PORTS], capture_output=True, text=True, timeout=120)
    assert "without openai 1.108.1 or later, and this environment has 1.107.3" in refused.stderr
