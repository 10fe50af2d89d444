"""The terms in which a backend says what it needs of a machine, and how Triton must be started for it.

The runtime cannot import the code that examines a machine, so `specserve.machine` passes that in as a `Machine`.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from subprocess import CompletedProcess
from typing import Protocol

from ..api.manifest import Manifest

NVIDIA_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"  # In NVIDIA's images, it makes CUDA work on an older driver.
FAILURE_FILE = "failure"  # If an engine dies, its backend says why in this file of the shared folder, and `serve` ends.
_NODE_VARIABLE = "SPECSERVE_NODE"


@dataclass(frozen=True)
class Fact:
    """The result of one check. `doctor` lists it, and `build` and `serve` refuse or warn if it has a fix."""

    name: str
    found: str  # a whole sentence if something is wrong, and otherwise a version or a path
    fix: str = ""  # empty if all is well
    fatal: bool = True  # If false, the backend can run even without the fix.

    @property
    def ok(self) -> bool:
        return not self.fix

    @property
    def stops(self) -> bool:
        return self.fatal and not self.ok

    def __str__(self) -> str:
        return f"{self.found} {self.fix}"


@dataclass(frozen=True)
class Job:
    """What a machine is to do. `doctor` asks about building and serving at once, and for no model in particular."""

    builds: bool = False
    serves: bool = False
    gpus: Sequence[int] = ()  # the numbers of the GPUs that the models are placed on
    manifest: Manifest | None = None  # of the repository that is about to be served


class Machine(Protocol):
    """What a backend can learn about this machine without importing its own libraries."""

    @property
    def gpu_names(self) -> list[str]:
        """The visible GPUs, in CUDA's order."""

    @property
    def cpu_count(self) -> int:
        """How many threads this process may run at once."""

    @property
    def has_mig_slices(self) -> bool: ...

    def is_gpu(self, number: int, name: str, or_its_card: bool = False) -> bool:
        """Whether a visible GPU is the model that a manifest names. A MIG slice may count as the card that it is on."""

    def device_names(self, numbers: Sequence[int]) -> str:
        """The CUDA_VISIBLE_DEVICES under which a process sees only these GPUs."""

    def triton_backends(self) -> list[str] | None:
        """The backends of the system's Triton, or None if the system has no Triton."""

    def version(self, package: str) -> str | None: ...

    def run_python(self, code: str, python: str = ...) -> CompletedProcess[str] | None:
        """Run the code in another process, by default of this Python. The result is None if that takes too long."""

    def check_extra(self, name: str) -> Fact: ...

    def check_driver(self) -> Fact: ...

    def check_placement(self, gpus: Sequence[int]) -> Iterator[Fact]:
        """Whether all of these GPUs are visible."""


@dataclass(frozen=True)
class Node:
    """This machine's place among those that share a target. The leader has rank 0, and alone runs Triton."""

    rank: int
    leader_host: str
    leader_port: int

    def to_environment(self) -> dict[str, str]:
        return {_NODE_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Node | None":
        return cls(**json.loads(text)) if (text := os.environ.get(_NODE_VARIABLE)) else None


@dataclass(frozen=True)
class Launch:
    """What a backend adds to the command that starts Triton."""

    flags: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    dropped_variables: Sequence[str] = ()  # those that Triton must not inherit
    # A command such as mpirun, which starts the system's Triton. Without one, the embedded Triton will do as well.
    wrapper: Sequence[str] = ()
    # The engine starts worker processes, so Triton gets SIGTERM and a few seconds to stop them, instead of SIGKILL.
    has_workers: bool = False


def launch_plainly(machine: Machine, gpus: Sequence[int], slots: int) -> Launch:
    """For a backend that runs in the public model's own process."""
    # Every step reads all the weights, which is a few percent faster from huge pages.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    return Launch(["--allow-gpu-metrics=false"], {"GLIBC_TUNABLES": tunables})
