"""Models of GPU, their figures, and the names that they go by."""

import re
from dataclasses import dataclass

# A MIG slice's name ends with its profile. "1c.3g.20gb" is one compute unit of an instance with three and 20 GB.
_PROFILE = re.compile(r"[ -]MIG[ -]((?:(\d)c\.)?([1-7])g\.(\d+)gb\S*)$", re.IGNORECASE)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    sm: int  # compute capability 8.9 is 89
    # These two come from the data sheet, for estimates. They are 0 for a GPU that the driver lists.
    gb_per_second: float = 0
    teraflops: float = 0  # dense, in 16 bits

    @property
    def is_slice(self) -> bool:
        """Whether this is one MIG instance of a card."""
        return _PROFILE.search(self.name) is not None

    @property
    def card_name(self) -> str:
        return _PROFILE.sub("", self.name)


# These allow planning on a machine without the GPU. The memory is what the driver reports, rounded down.
_BASE_MODELS = [
    Gpu("T4", 15, 75, 320, 65),
    Gpu("A10", 22, 86, 600, 125),
    Gpu("A10G", 22, 86, 600, 70),
    Gpu("A40", 44, 86, 696, 150),
    Gpu("A100-40GB", 40, 80, 1555, 312),
    Gpu("A100-80GB", 80, 80, 2039, 312),
    Gpu("L4", 22, 89, 300, 121),
    Gpu("L40", 44, 89, 864, 181),
    Gpu("L40S", 44, 89, 864, 362),
    Gpu("H100", 79, 90, 3350, 989),
    Gpu("H100-NVL", 93, 90, 3900, 835),
    Gpu("H200", 140, 90, 4800, 989),
    Gpu("B200", 178, 100, 8000, 2250),
    Gpu("GB10", 119, 121, 273, 125),  # its memory is the host's
    Gpu("RTX-3090", 24, 86, 936, 71),
    Gpu("RTX-4090", 23, 89, 1008, 165),
    Gpu("RTX-5090", 31, 120, 1792, 209),
    Gpu("RTX-A6000", 47, 86, 768, 155),
]
# Release 0.1 recorded these under a base model's name, if at all. A laptop's arithmetic varies with its power limit.
_VARIANTS = [
    Gpu("A100-PCIe-40GB", 40, 80, 1555, 312),
    Gpu("A100-PCIe-80GB", 80, 80, 1935, 312),
    Gpu("H100-PCIe", 79, 90, 2000, 756),
    Gpu("H200-NVL", 140, 90, 4800, 835),
    Gpu("GH200", 95, 90, 4000, 989),
    Gpu("GH200-144G", 142, 90, 4900, 989),
    Gpu("RTX-3090-Ti", 23, 86, 1008, 80),
    Gpu("RTX-4090-D", 23, 89, 1008, 147),
    Gpu("RTX-4080-Laptop", 11, 89, 432, 49),
    Gpu("RTX-4090-Laptop", 15, 89, 576, 66),
    Gpu("RTX-5080-Laptop", 15, 120, 896, 46),
    Gpu("RTX-5090-Laptop", 23, 120, 896, 64),
    Gpu("RTX-PRO-6000", 95, 120, 1792, 503),
    Gpu("RTX-PRO-6000-Max-Q", 95, 120, 1792, 438),
    Gpu("RTX-PRO-6000-Server", 95, 120, 1597, 480),
]
KNOWN_GPUS = [*_BASE_MODELS, *_VARIANTS]

# These words never distinguish two models. Any other word might, so a name with an unknown word is not matched.
_FILLER = re.compile(r"nvidia|geforce|tesla|gpu|blackwell|workstation|edition|pcie|sxm\d?|hbm\de?")
_GH200_HOST_MEMORY = {"120gb", "480gb"}  # the driver names a GH200 by its CPU's memory
_SLICE_USABLE = 0.9  # the driver keeps up to a tenth of a slice's share of the memory


def gpu_named(name: str) -> Gpu | None:
    """Look up one of our names in any case, or the driver's, such as "NVIDIA A100-SXM4-80GB" or "... MIG 3g.40gb"."""
    if profile := _PROFILE.search(name):
        card = gpu_named(name[: profile.start()])
        return card and _slice_of(card, profile)
    gpu = _closest(name, KNOWN_GPUS)
    if gpu and all(_describes(word, gpu) for word in _words(name) - _words(gpu.name)):
        return gpu
    return None


def nearest_gpu(name: str) -> Gpu | None:
    """Like `gpu_named`, but skip a user's own words, as in "H100 DGX". A laptop's GPU or a slice must match fully."""
    guessable = not (_words(name) & {"laptop", "mobile", "mig"})
    return gpu_named(name) or (_closest(name, KNOWN_GPUS) if guessable else None)


def is_called(gpu: Gpu, name: str) -> bool:
    """Whether `name` means this GPU. It may be the driver's name, our name, or the name of its base model."""
    models = [gpu, gpu_named(gpu.name), None if gpu.is_slice else _closest(gpu.name, _BASE_MODELS)]
    return any(model and model.name == name for model in models)


def _closest(name: str, models: list[Gpu]) -> Gpu | None:
    fitting = [gpu for gpu in models if _words(gpu.name) <= _words(name)]
    # If two names match as many words, the earlier wins: an "H100 NVL PCIe" is an H100 NVL.
    return max(fitting, key=lambda gpu: len(_words(gpu.name)), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx(?=\w)", "rtx ", name.lower())))


def _describes(word: str, gpu: Gpu) -> bool:
    if gpu.name == "GH200" and word in _GH200_HOST_MEMORY:
        return True
    if size := re.fullmatch(r"(\d+)gb?", word):
        return gpu.memory_gib <= int(size[1]) <= 1.1 * gpu.memory_gib
    return _FILLER.fullmatch(word) is not None


def _slice_of(card: Gpu, profile: re.Match[str]) -> Gpu | None:
    """A slice's bandwidth is in proportion to its memory, and its arithmetic to its compute units."""
    units = int(profile[2] or profile[3]) / (4 if card.name.startswith("RTX-PRO") else 7)
    share = round(8 * int(profile[4]) / card.memory_gib) / 8
    if not (0 < share <= 1 and 0 < units <= 1):
        return None
    name = f"{card.name}-MIG-{profile[1].lower()}"
    memory = _SLICE_USABLE * share * card.memory_gib
    return Gpu(name, memory, card.sm, share * card.gb_per_second, units * card.teraflops)
