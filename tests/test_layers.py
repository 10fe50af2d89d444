"""The source's shape: each layer imports only those before it, and only a backend's own folders know its name."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from specserve.runtime.backends import BACKENDS

ROOT = Path(__file__).parents[1]
LAYERS = [
    *(f"specserve.runtime.{name}" for name in ("api", "text", "speculation", "engine", "backends", "triton")),
    "specserve",
    *(f"specbuild.{name}" for name in ("errors", "recipe", "store", "models", "migrations", "backends")),
    *(f"specbuild.{name}" for name in ("repository", "pipeline", "local", "tuning", "deploy", "commands")),
]
# NVIDIA's image has these. A backend's folder may import more, since it is loaded only where that backend runs.
RUNTIME_LIBRARIES = {"numpy", "tokenizers", "jinja2", "pydantic", "llguidance", "jsonschema", "referencing"}


def sources():
    for top in ("serve", "build"):
        for path in sorted((ROOT / top).rglob("*.py")):
            yield ".".join(path.relative_to(ROOT / top).with_suffix("").parts), path.read_text()


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def imports(module, source):
    """Each import as a full name, and whether it was written as a relative one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from ((f"{base}.{alias.name}", bool(node.level)) for alias in node.names)


def layer(name):
    return next((index for index, package in enumerate(LAYERS) if within(name, package)), None)


def upward_imports(module, source):
    """A name of ours that is in no layer is an old import path, which could lead to any layer."""
    ours = [name for name, _ in imports(module, source) if name.partition(".")[0] in ("specserve", "specbuild")]
    return [name for name in ours if layer(name) is None or layer(name) > layer(module)]


def test_every_module_is_in_a_layer_and_imports_none_after_its_own():
    assert {module for module, _ in sources() if layer(module) is None} == {"specbuild.__init__"}
    found = {module: upward_imports(module, source) for module, source in sources() if layer(module) is not None}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("specserve.runtime.api.wire", "from ..engine.runner import Row"),
        ("specserve.runtime.speculation.__init__", "def late():\n    from .. import engine"),
        ("specserve.runtime.backends.cpu.runner", "from ....gpus import Gpu"),
        ("specserve.cli", "import specbuild.recipe"),
        ("specbuild.models.plan", "from ..backends.support import check_support"),
        ("specbuild.models.plan", "from ..support import check_support"),
    ],
)
def test_an_upward_import_is_found_however_it_is_written(module, source):
    assert upward_imports(module, source)


def test_the_runtime_can_be_copied_under_another_name_into_nvidias_image():
    for module, source in sources():
        if within(module, "specserve.runtime"):
            needed = {name.partition(".")[0] for name, relative in imports(module, source) if not relative}
            extra = needed - sys.stdlib_module_names - RUNTIME_LIBRARIES
            if module.endswith("tensorrt.streaming"):  # It is imported only under `serve`, which needs the same.
                extra.remove("tritonclient")
            assert not extra & {"specserve", "click", "tritonclient", "rich", "triton_python_backend_utils"}, module
            assert not extra or in_a_backends_folder(module), module


def in_a_backends_folder(module):
    return any(
        within(module, f"{top}.backends.{name}") for top in ("specserve.runtime", "specbuild") for name in BACKENDS
    )


def names_in(node):
    """The backends' names below a node. `cpu` is also a device, and `torch` a key of doctor's facts."""
    if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(".device"):
        return []
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "facts":
        return []
    if isinstance(node, ast.Constant):
        return [node.value] if node.value in BACKENDS else []
    return [name for child in ast.iter_child_nodes(node) for name in names_in(child)]


def branches_on_a_name(source):
    """The lines with a condition that names a backend, or with a table of several."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        conditions = [getattr(node, "test", None), getattr(node, "pattern", None), *getattr(node, "ifs", ())]
        conditions.append(node if isinstance(node, ast.Compare) else None)
        lines |= {condition.lineno for condition in conditions if condition and names_in(condition)}
        items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())
        if sum(isinstance(item, ast.Constant) and item.value in BACKENDS for item in items) > 1:
            lines.add(node.lineno)
    return sorted(lines)


def test_no_backend_is_named_in_a_condition_outside_its_folders_and_the_registry():
    outside = {module: source for module, source in sources() if not in_a_backends_folder(module)}
    del outside["specserve.runtime.backends.__init__"]
    assert {module: lines for module, source in outside.items() if (lines := branches_on_a_name(source))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "exact = info.backend == 'cpu'",
        "if name in ('tensorrt', 'llmapi'): pass",
        "x = 1 if name.startswith('torch') else 2",
        "match name:\n    case 'llmapi': pass",
        "IMAGES = {'cpu': 1, 'torch': 2}",
    ],
)
def test_a_condition_on_a_name_is_found_however_it_is_written(source):
    assert branches_on_a_name(source)
