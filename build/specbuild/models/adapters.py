"""A recipe's LoRA adapters: one that is merged into a model, and those that are served beside the target."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from specserve.runtime.api.manifest import AdapterEntry
from specserve.runtime.backends.record import Backend
from specserve.runtime.text.tokenizer_files import TEMPLATE_FILE

from ..errors import Finding
from ..recipe import ModelName
from ..store.cache import Cache, Entry, write_json
from .checkpoint import Checkpoint
from .checkpoint.lora.adapter import PREFIX, Adapter, Pair
from .checkpoint.lora.changes import OTHER_BASE, Shapes, is_transposed, pattern_name
from .checkpoint.lora.names import StoredNames, plain_name
from .checkpoint.lora.source import MergedSource
from .checkpoint.opening import open_files
from .checkpoint.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_same_name
from .checkpoint.streaming import TensorFile, write_tensors
from .checkpoint.tensors import shapes_in
from .checkpoint.tokenizer import TOKENIZER_FILES
from .layers import Decoder
from .model_plan import ModelPlan

_TOWER = re.compile(r"\w*(vision|visual|audio|multi_modal)")
_MATRICES = ("weight", "qweight", "weight_packed")  # what each kind of checkpoint calls a module's matrix
# For these families, TensorRT-LLM and vLLM read tie_word_embeddings. For some others they tie the head regardless.
_MAY_BE_UNTIED = ("llama", "qwen", "mistral", "ministral", "granite", "gemma3", "gemma4")
_UNMATCHED = "The headers of {}'s weights cannot be read here, so {} will be matched with them only in the build."


@dataclass(frozen=True)
class AdapterPlan:
    """One of the recipe's `adapters`."""

    name: str
    spec: ModelName
    adapter: Adapter

    @property
    def label(self) -> str:
        return f"adapter {self.name} ({self.adapter.name})"

    @property
    def pairs(self) -> list[Pair]:
        """Those of the decoder. Only text is served, so the towers that read images and sound never run."""
        return [pair for pair in self.adapter.pairs if not _TOWER.match(plain_name(pair.module))]

    @property
    def rank(self) -> int:
        return max((self.adapter.shapes[pair.a][0] for pair in self.pairs), default=1)

    @property
    def file_bytes(self) -> int:
        """PEFT saves float32 by default."""
        return 4 * sum(math.prod(self.adapter.shapes[key]) for pair in self.pairs for key in (pair.a, pair.b))

    def manifest_entry(self, path: str) -> AdapterEntry:
        return AdapterEntry(path, self.rank, self.spec.short_name, self.adapter.source.commit)


def plan_adapter(name: str, spec: ModelName, cache: Cache) -> AdapterPlan:
    source = open_files(spec, cache)
    if ADAPTER_CONFIG not in source.files:
        raise source.lacks(ADAPTER_CONFIG, "Name a LoRA adapter that PEFT has saved.")
    return AdapterPlan(name, spec, Adapter(source))


def slot_bytes(target: Checkpoint, rank: int) -> float:
    """An estimate of the room that an engine keeps for one adapter, in 16 bits.

    It pads the rank, and has room for every matrix but the routed experts'. One side of each is the hidden size.
    """
    decoder, sides = Decoder(target), 0.0
    hidden = decoder.hidden or 1
    for layer in decoder.layers():
        routed = layer.routed / (hidden * decoder.experts.width) if decoder.experts else 0
        sides += (layer.matrices - routed) * hidden + (layer.parameters - layer.routed) / hidden
    return 2.0 * max(8, 1 << (rank - 1).bit_length()) * sides


def check_merge(model: ModelPlan, backend: Backend) -> Iterator[Finding]:
    source = model.checkpoint.source
    if not isinstance(source, MergedSource):
        if ADAPTER_CONFIG in source.files:
            message = f"The {model.label} has whole weights and an {ADAPTER_CONFIG}. The weights are used as they are."
            yield Finding("warning", message, "If they do not hold the adapter yet, name them as its `base` too.")
        return
    adapter, base = source.adapter, source.base
    tokenizer = "its own tokenizer files" if adapter.source.files & set(TOKENIZER_FILES) else "its base's tokenizer"
    yield Finding("note", f"The {model.label} is a LoRA adapter with {tokenizer}. It will be merged into {base.name}.")
    if "config.json" in adapter.source.files and adapter.source.name != base.name:
        yield Finding("note", f"The config.json of {adapter.name} is not read. As in PEFT, the base's is used.")
    if not source.is_matched:
        yield Finding("warning", _UNMATCHED.format(base.name, adapter.name))
    family = str(model.checkpoint.text_config.get("model_type"))
    if source.unties and not backend.in_process and not family.startswith(_MAY_BE_UNTIED):
        yield Finding(
            "error",
            f"The {model.label} makes the head differ from the embeddings, "
            f"and the {backend.name} backend may tie the two regardless for a {family} model.",
            "Train it with ensure_weight_tying, or use `backend: torch`.",
        )


def check_adapter(plan: AdapterPlan, target: ModelPlan, model_name: str) -> Iterator[Finding]:
    """The findings that apply on any backend that serves adapters."""
    adapter, checkpoint = plan.adapter, target.checkpoint
    if plan.name == model_name:
        yield Finding("error", f"The {plan.label} has the name of the model itself.", "Rename one of them.")
    named = adapter.base.model if adapter.base else adapter.config.base_model_name_or_path
    if named and not is_same_name(named, checkpoint.name):
        yield Finding(
            "warning",
            f"The {plan.label} was trained on {named!r}, and the target is {checkpoint.name}.",
            "Its answers will be wrong unless that is the same model or a quantized copy.",
        )
    if others := len(adapter.pairs) - len(plan.pairs):
        yield Finding("note", f"The {plan.label} also changes {others} matrices that read no text. They are left out.")
    if not plan.pairs:
        yield Finding("error", f"The {plan.label} has no LoRA matrices for the decoder.", "Remove it.")
    if differences := _text_differences(adapter, checkpoint):
        yield Finding(
            "warning",
            f"The {plan.label} has another {' and another '.join(differences)}, but all adapters use the target's.",
            "To use its own, serve it as target.model.",
        )
    if not checkpoint.tensor_shapes:
        yield Finding("warning", _UNMATCHED.format(checkpoint.name, f"the {plan.label}"))


def stored_modules(plan: AdapterPlan, target: Checkpoint, shapes: Shapes) -> dict[Pair, str]:
    """The target's own name for the module of each pair. Raise unless each fits."""
    adapter, names, found = plan.adapter, StoredNames(shapes), {}
    for pair in plan.pairs:
        stored = next(filter(None, (names.find(f"{pair.module}.{name}") for name in _MATRICES)), None)
        if stored is None:
            raise adapter.fault(f"changes {pair.module}, but {target.name} has no such matrix", OTHER_BASE)
        pattern_name(adapter, pair)
        shape = adapter.shapes[pair.b][0], adapter.shapes[pair.a][1]
        shape = shape[::-1] if is_transposed(adapter, pair, target.config) else shape
        if shape != shapes[stored] and not (target.quantization and _packs(shapes[stored], shape, stored)):
            text = f"was trained for {stored} of shape {list(shape)}, but {target.name} has {list(shapes[stored])}"
            raise adapter.fault(text, OTHER_BASE)
        found[pair] = stored.rpartition(".")[0]
    return found


def adapter_files(plan: AdapterPlan, target: Checkpoint, cache: Cache) -> Entry:
    """A copy in PEFT's layout, with the target's own names for its modules and only the settings that they need.

    An engine renames an adapter's tensors as it does a checkpoint's, and passes over those that then match nothing.
    """
    adapter, config = plan.adapter, plan.adapter.config
    modules = stored_modules(plan, target, target.tensor_shapes or shapes_in(target.fetch_weights()))
    trained_as = {f"^{re.escape(module)}": pattern_name(adapter, pair) for pair, module in modules.items()}
    settings = config.model_dump(include={"peft_type", "task_type", "lora_alpha", "use_rslora", "fan_in_fan_out"})
    settings |= {
        "r": plan.rank,
        "target_modules": sorted(modules.values()),
        "rank_pattern": {key: r for key, name in trained_as.items() if (r := config.rank_of(name)) != plan.rank},
        "alpha_pattern": {
            key: a for key, name in trained_as.items() if (a := config.alpha_of(name)) != config.lora_alpha
        },
    }
    names = {
        f"{PREFIX}{module}.lora_{letter}.weight": key
        for pair, module in modules.items()
        for letter, key in (("A", pair.a), ("B", pair.b))
    }

    def build(folder: Path) -> None:
        file = TensorFile(adapter.fetch(), adapter.name)
        write_tensors(folder / ADAPTER_WEIGHTS, {new: (file.tensors[old], file.raw(old)) for new, old in names.items()})
        write_json(folder / ADAPTER_CONFIG, settings)

    inputs = {"kind": "adapter", "weights": adapter.source.digest(ADAPTER_WEIGHTS), "settings": settings}
    return cache.get_or_build(adapter.name, inputs | {"names": cache.key(names)}, build)


def _packs(stored: tuple[int, ...], shape: tuple[int, ...], name: str) -> bool:
    """Whether a quantized tensor may hold a matrix of this shape, with several numbers in each element."""
    if stored[1:] == (1,):  # bitsandbytes flattens it.
        return stored[0] in [math.prod(shape) // count for count in (2, 4, 8)]
    rows, columns = shape[::-1] if name.endswith("qweight") else shape
    packed = [(rows, columns // count) for count in (2, 4, 8, 16)] + [(rows // count, columns) for count in (4, 8, 16)]
    return stored in packed


def _text_differences(adapter: Adapter, target: Checkpoint) -> list[str]:
    source, found = adapter.source, []
    added = source.read_json("tokenizer.json").get("added_tokens") or ()
    if any(target.tokenizer.tokens.get(each.get("id")) != each.get("content") for each in added):
        found.append("tokenizer")
    template = source.read_json("tokenizer_config.json").get("chat_template")
    if TEMPLATE_FILE in source.files:
        template = source.fetch(TEMPLATE_FILE).read_text(encoding="utf-8", errors="replace")
    if isinstance(template, str) and template != target.tokenizer.chat_template:
        found.append("chat template")
    return found
