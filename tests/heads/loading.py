"""Opens the stored heads as a build and a server would."""

import json
import shutil
from pathlib import Path

from specbuild.models.plan import make_plan
from specbuild.recipe import parse_recipe
from specbuild.store.cache import Cache
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.backends.loading import load_head, load_runner
from support.commands import cli, write_recipe
from support.slotted import Slotted

FIXTURES = Path(__file__).parent / "fixtures"
TARGET, TARGET_LAYERS = FIXTURES / "target", 8
RANDOM = {folder.name: folder for folder in sorted((FIXTURES / "random").iterdir())}
OVERFIT = FIXTURES / "overfit"
ANSWERS = json.loads((OVERFIT / "answers.json").read_text())


def plan_for(head, backend="torch", **keys):
    recipe = {"backend": backend, "target": {"model": str(TARGET)}, "draft": {"model": str(head)}, **keys}
    return make_plan(parse_recipe(recipe), Cache())


def check(tmp_path, head, status=1, target=TARGET, **keys):
    return cli("check", write_recipe(tmp_path, target, head, **{"backend": "torch", **keys}), status=status).output


def runner_for(head, target):
    from specserve.runtime.backends.torch.heads.runner import HeadRunner

    entry = plan_for(head, limits={"max_seq_len": target.max_seq_len}).head.manifest_entry(".", {})
    return Slotted(HeadRunner(head, entry, target))


def head_on(repository):
    """The runners of a repository's head and of its target."""
    manifest = Manifest.read(repository)
    backend, head = manifest.backend, manifest.head
    target = load_runner(backend, repository / manifest.target.path, manifest.target, 2, head.shape.taps)
    return Slotted(load_head(backend, repository / head.path, head, target)), target


def changed(head, folder, layers=None, **keys):
    """A copy with other keys in its config. `layers` are for the config of its decoder layers."""
    shutil.copytree(head, folder)
    config = json.loads((folder / "config.json").read_text()) | keys
    config.get("transformer_layer_config", config).update(layers or {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
