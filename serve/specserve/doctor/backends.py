"""Which facts each backend depends on."""

from collections.abc import Mapping
from dataclasses import dataclass

from .facts import Fact

_TRITON = ("Triton", "libpython", "numpy")
_MPI = ("[build]", "protobuf", "GPUs", "driver", "mpirun", "pyarrow")
# What a backend needs in any case, and what it also needs to be served. None where it only runs served.
_NEEDS = {
    "tensorrt": ((*_MPI, "engines", "tensorrtllm backend", *_TRITON), None),
    "llmapi": ((*_MPI, "TensorRT-LLM", "openai", *_TRITON), None),
    "torch": (("torch", "[torch]", "protobuf"), _TRITON),
    "cpu": (("[cpu]", "protobuf"), _TRITON),
}
BACKENDS = tuple(_NEEDS)


@dataclass(frozen=True)
class Readiness:
    backend: str
    device: str
    serves: bool
    in_process: bool
    missing: list[str]  # names of facts

    def __str__(self) -> str:
        needs = f"needs {', '.join(self.missing)}"
        if self.serves:
            return f"yes, on the {self.device}"
        return f"in process only, on the {self.device}; serving {needs}" if self.in_process else f"no; it {needs}"


def readiness(facts: Mapping[str, Fact]) -> list[Readiness]:
    found, stopping = [], {name for name, fact in facts.items() if fact.fatal and not fact.ok}
    for backend, (always, serving) in _NEEDS.items():
        lacking, unserved = ([name for name in names if name in stopping] for names in (always, serving or ()))
        on_gpu = serving is None or (backend == "torch" and facts["CUDA"].ok)
        found.append(
            Readiness(
                backend,
                "GPU" if on_gpu else "CPU",
                not (lacking or unserved),
                bool(serving) and not lacking,
                lacking + unserved,
            )
        )
    return found


def advice(facts: Mapping[str, Fact], backends: list[Readiness]) -> str:
    """The best backend here, in a sentence."""
    ranked = sorted(backends, key=lambda b: (b.device == "CPU", not b.serves, b.backend != "cpu" and b.device == "CPU"))
    best = next((b for b in ranked if b.serves or b.in_process), None)
    words = "Nothing here can do speculative decoding yet."
    if best:
        how = "" if best.serves else ", without a server (`specserve generate --recipe`)"
        words = f"This machine can do speculative decoding with `backend: {best.backend}`, on the {best.device}{how}."
    if facts["protobuf"].fatal and not facts["protobuf"].ok:  # no extra would help
        return f"{words} {facts['protobuf'].found} {facts['protobuf'].fix}"
    if facts["CUDA"].ok and not (best and best.device == "GPU"):
        nearest = facts["[torch]"] if facts["torch"].ok else facts["torch"]
        return f"{words} The shortest way to use its GPU is `backend: torch`. {nearest.fix}"
    return words if best else f"{words} The shortest way is `backend: cpu`. {facts['[cpu]'].fix}"
