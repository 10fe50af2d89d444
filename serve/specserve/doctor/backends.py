"""Which facts each backend depends on."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..runtime import backends as registry
from .facts import Fact

_TRITON = ("Triton", "libpython", "numpy")
BACKENDS = tuple(registry.BACKENDS)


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
    for name, backend in registry.BACKENDS.items():
        lacking, unserved = ([need for need in needs if need in stopping] for needs in (backend.needs, _TRITON))
        on_gpu = backend.device == "gpu" or (backend.device == "any" and facts["CUDA"].ok)
        serves, in_process = not (lacking or unserved), backend.in_process and not lacking
        found.append(Readiness(name, "GPU" if on_gpu else "CPU", serves, in_process, lacking + unserved))
    return found


def advice(facts: Mapping[str, Fact], backends: list[Readiness]) -> str:
    """The best backend here, in a sentence."""

    def rank(each: Readiness) -> tuple[bool, ...]:
        """Prefer a backend that runs on a GPU, then one that can serve, and then one made for that device alone."""
        return each.device == "CPU", not each.serves, registry.BACKENDS[each.backend].device != each.device.lower()

    best = min((each for each in backends if each.serves or each.in_process), key=rank, default=None)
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
