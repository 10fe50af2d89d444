"""Every public Python name of the release is still there, and can be called as it was."""

import importlib
import subprocess
import sys

import pytest

from compatibility.pins.names import differences, importing_process
from compatibility.release import recorded

# Internals that have changed, and that no manual showed. These are exempt, with all that is below them.
RETIRED = [
    *(f"specserve.runtime.{name}" for name in ("drafting", "loop", "policy", "local.engine", "local.scheduler")),
    *(f"specserve.runtime.interfaces.{name}" for name in ("Engine", "KeepDrafting", "Proposal", "Session")),
    "specserve.runtime.sampling.Sampler",
    *(f"specserve.runtime.tensorrt.{name}" for name in ("engine", "bls.EngineModel")),
    "specserve.runtime.options.Options",
    "specserve.gateway.exchange.Exchange",
    *(f"specserve.launch.{name}" for name in ("endpoints.Endpoints", "endpoints.PROTOCOLS")),
    "specserve.launch.security.Security.warnings",
    *(f"specbuild.{name}" for name in ("cpu.writer", "kubernetes.Cluster", "repository.RUNTIME_NAME")),
    *(f"specbuild.output.{name}" for name in ("Staging", "check_output", "replacing")),
]

PINS = recorded("names")
FRONT_DOORS = ("specserve", "specbuild", "specserve.client")


def dotted(key):
    return key.replace(":", ".")


def covered_by(entry):
    return [key for key in PINS if f"{dotted(key)}.".startswith(f"{entry}.")]


def exported():
    """What the front doors export, under every name that it had."""
    keys = {
        f"{module}:{name}"
        for module in FRONT_DOORS
        for name in {*PINS[module]["all"], *importlib.import_module(module).__all__}
    }
    objects = {PINS[key].get("same_as", key) for key in keys if key in PINS}
    keys |= {key for key, pin in PINS.items() if pin.get("same_as", key) in objects}
    return keys | {key for key in PINS if ":" in key and key.rpartition(".")[0] in keys}


def objection_to(entry):
    keys = covered_by(entry)
    if not keys:
        return "was never released"
    if exported().intersection(keys):
        return "is exported"
    if not any(differences(key, PINS[key]) for key in keys):
        return "is unchanged"
    return None


@pytest.mark.parametrize("package", ["specserve", "specbuild"])
def test_every_name_is_kept(package):
    exempt = {key for entry in RETIRED for key in covered_by(entry)}
    kept = [key for key in covered_by(package) if key not in exempt]
    with importing_process() as process:
        found = process.map(differences, kept, [PINS[key] for key in kept])
        broken = [f"{dotted(key)} {how}" for key, hows in zip(kept, found, strict=True) for how in hows]
    assert kept
    assert not broken, "\n".join(broken)


def test_the_modules_that_came_with_the_package_are_still_its_attributes():
    program = "import specserve as s; print(s.runtime.errors.Overloaded.code, s.runtime.results.Reply.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "OVERLOADED Reply\n"


def test_only_internals_that_really_changed_are_retired():
    assert {entry: objection for entry in RETIRED if (objection := objection_to(entry))} == {}


@pytest.mark.parametrize(
    ("entry", "objection"),
    [
        ("specserve.Client", "is exported"),
        ("specserve.client.GenerateOptions.top_k", "is exported"),
        ("specserve.runtime.results.Reply.text", "is exported"),
        ("specserve.runtime", "is exported"),
        ("specbuild.local", "is exported"),
        ("specserve.cli.main", "is unchanged"),
        ("specserve.cl", "was never released"),
    ],
)
def test_what_may_not_be_retired(entry, objection):
    assert objection_to(entry) == objection


def test_the_pins_follow_inheritance_and_hold_the_options_of_generate():
    assert PINS["specserve:Client.generate"]["parameters"][1:] == [["prompt", "either", None], ["options", "**", None]]
    assert PINS["specserve:Overloaded.code"]["is"] == "OVERLOADED"
    assert "specserve:Unavailable" in PINS["specserve:Overloaded"]["bases"]
    assert "specserve.client:GenerateOptions.draft_tokens" in PINS
