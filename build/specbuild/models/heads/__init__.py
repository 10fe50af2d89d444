"""Trained draft heads: planning a recipe's head, and checking it against its target and its own weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from specserve.runtime.api.heads import HEAD_NAMES, HeadEntry, HeadMethod, HeadShape, tensor_name, weight_files
from specserve.runtime.api.options import MAX_DRAFT_TOKENS
from specserve.runtime.backends import BACKENDS

from ...errors import Finding, RecipeError
from ...recipe import ModelSpec, Recipe
from ..checkpoint import CheckpointFiles
from ..checkpoint.sources import is_same_name
from ..checkpoint.tensors import shapes_in
from ..model_plan import ModelPlan
from ..sizes import sizes_of
from .built_in import MTP_KEYS, built_in_head, lacks_head_tensors, mtp_names, mtp_shape
from .configs import HeadConfig
from .family_heads import FamilyHead, read_family_head
from .recognition import HeadCheckpoint

_FIXED_LENGTH = 3  # Heads that take a pass for each token are trained for about this many.
# The keys of the recipe's `draft` that a head accepts. Its own code is never run, so trust_remote_code is harmless.
_ACCEPTED_KEYS = (
    *("method", "model", "revision", "max_seq_len", "trust_remote_code"),
    # These are accepted only with the target's values.
    *("gpus", "nodes", "tensor_parallel", "pipeline_parallel", "expert_parallel", "kv_cache_quantization"),
)
_SHOWN_FAULTS = 3
_RIGHT_HEAD = "Choose a head that was trained for this target."


@dataclass(frozen=True)
class HeadPlan:
    """A head that `has_files` has either a `shape` and a `config`, or a `family`. One inside its target has none.

    That may have an `own_shape` instead, by which a build for our own engine takes it out of the target's files.
    """

    method: HeadMethod
    spec: ModelSpec
    checkpoint: CheckpointFiles  # the target's, if the head is inside it
    max_seq_len: int
    layers: int
    block_tokens: int | None = None  # how many tokens one pass drafts, unless it takes a pass for each
    layout: Literal["original", "speculators"] = "original"
    config: HeadConfig | None = None
    shape: HeadShape | None = None
    family: FamilyHead | None = None
    own_shape: HeadShape | None = None

    @property
    def computed_shape(self) -> HeadShape | None:
        """What our own engine would compute."""
        return self.shape or self.own_shape

    def stored_names(self, stored: Collection[str]) -> dict[str, str]:
        """The stored name of each of the tensors of `computed_shape`."""
        return {own: name for name in stored if (own := tensor_name(name))} if self.has_files else mtp_names(stored)

    @property
    def has_files(self) -> bool:
        """Whether it is a checkpoint of its own, and not layers inside the target's."""
        return bool(self.spec.model)

    @property
    def is_pickled(self) -> bool:
        return self.checkpoint.index_file.startswith("pytorch_model")

    @property
    def label(self) -> str:
        return f"{HEAD_NAMES[self.method]} head {'' if self.has_files else 'of '}{self.checkpoint.name}"

    @property
    def summary(self) -> str:
        layers = f"{self.layers} layer{'s' * (self.layers != 1)}"
        block = f", {self.block_tokens} tokens in a pass" if self.block_tokens else ""
        if not (outline := self.shape or self.family):
            return layers + block
        reads = f"the input of the target's layers {outline.taps}" if outline.taps else "the target's KV cache"
        return f"{layers}, {outline.draft_vocab_size} tokens to draft from{block}, reads {reads}"

    def manifest_entry(self, path: str | None, settings: dict[str, Any]) -> HeadEntry:
        name, commit = self.spec.short_name or "the target's own", self.checkpoint.source.commit
        return HeadEntry(
            name, commit, self.method, path, self.computed_shape if path else None, self.max_seq_len, settings
        )


def plan_head(spec: ModelSpec, checkpoint: HeadCheckpoint, target: ModelPlan) -> HeadPlan:
    """A head's max_position_embeddings is only the length that it was trained at, so that sets no limit."""
    method, length = checkpoint.method, _length(spec, target)
    if checkpoint.is_of_a_family:
        family = read_family_head(checkpoint)
        return HeadPlan(method, spec, checkpoint, length, family.layers, family.block_tokens, family=family)
    config = HeadConfig(checkpoint)
    shape = config.shape(sizes_of(target.checkpoint).layers)
    return HeadPlan(
        method, spec, checkpoint, length, shape.layers, shape.block_tokens, checkpoint.layout, config, shape
    )


def plan_mtp(spec: ModelSpec, target: ModelPlan) -> HeadPlan:
    """Plan the target's own head. Its method is dspark if the target has DSpark stages in place of MTP layers."""
    head = built_in_head(target.checkpoint)
    if spec.method not in ("mtp", head.method):
        raise RecipeError(
            f"draft.method is {spec.method}, but {target.checkpoint.name} has no such head inside it. "
            "Name a head in draft.model, or set the method to mtp if the checkpoint has MTP layers."
        )
    length, shape = _length(spec, target), mtp_shape(target.checkpoint)
    return HeadPlan(head.method, spec, target.checkpoint, length, head.layers, head.block_tokens, own_shape=shape)


def implied_head(recipe: Recipe, target: ModelPlan) -> HeadPlan | None:
    """The target's own head, for a recipe that names no draft, if our own engine runs it and its tensors are whole."""
    head = _declared_head(recipe, target)
    return head if head and not _obstacle(head) else None


def check_implied_head(recipe: Recipe, target: ModelPlan) -> Iterator[Finding]:
    if (head := _declared_head(recipe, target)) and (obstacle := _obstacle(head)):
        fix = "To insist on it, set `draft: {method: mtp}`."
        yield Finding("note", f"The {head.label} is not used, because it {obstacle}.", fix)


def _declared_head(recipe: Recipe, target: ModelPlan) -> HeadPlan | None:
    if BACKENDS[recipe.backend].in_process and recipe.speculation.built_in_head and not recipe.draft:
        with suppress(RecipeError):  # A config that cannot be read is reported for the target.
            if mtp_shape(target.checkpoint):
                return plan_mtp(ModelSpec.model_validate({"method": "mtp"}), target)
    return None


def _obstacle(head: HeadPlan) -> str | None:
    """Fine-tunes often drop a head's tensors, so one that nobody asked for must be seen to have them."""
    if not (head.checkpoint.tensor_shapes or head.checkpoint.weight_index):
        return "cannot be seen in the checkpoint before its weights are fetched"
    return next(own_faults(head), None)


def own_faults(head: HeadPlan) -> Iterator[str]:
    """Why our own engine cannot compute a head that has no `shape`. Each is a clause.

    Where the headers cannot be read, the index gives the names, and the build checks the shapes.
    """
    if shape := head.own_shape:
        stored, wanted = head.checkpoint.tensor_shapes, shape.tensors()
        names = head.stored_names(stored or head.checkpoint.weight_index.get("weight_map", ()))
        found = {own: stored.get(name) or wanted.get(own, ()) for own, name in names.items()}
        yield from shape.faults(found) if found else ()
    elif not head.shape:
        yield "is not one dense, unquantized layer of Qwen3.5's, which is the one kind of MTP that runs in process"


def _length(spec: ModelSpec, target: ModelPlan) -> int:
    return min(target.max_seq_len, spec.max_seq_len or target.max_seq_len)


def with_draft_length(recipe: Recipe, head: HeadPlan) -> Recipe:
    """Default max_draft_tokens to the head's whole block, or to a short chain on a backend that never adapts it."""
    length = head.block_tokens
    if not length and not BACKENDS[recipe.backend].plans_rounds:
        length = _FIXED_LENGTH
    if not length or "max_draft_tokens" in recipe.speculation.model_fields_set:
        return recipe
    speculation = recipe.speculation.model_copy(update={"max_draft_tokens": min(length, MAX_DRAFT_TOKENS)})
    return recipe.model_copy(update={"speculation": speculation})


def check_head(head: HeadPlan, target: ModelPlan, recipe: Recipe) -> Iterator[Finding]:
    yield from _check_spec(head, target)
    if outline := head.shape or head.family:
        mismatches = list(_mismatches(head, outline, target))
        yield from (Finding("error", f"The {head.label} {mismatch}.", _RIGHT_HEAD) for mismatch in mismatches)
        yield from _check_tensors(head, head.checkpoint.tensor_shapes)
        if head.config and not mismatches:
            yield from _check_name(head, target)
    else:
        yield from _check_built_in(head, target)
    if head.block_tokens and (most := recipe.speculation.max_draft_tokens) > head.block_tokens:
        message = f"speculation.max_draft_tokens is {most}, but the {head.label} drafts {head.block_tokens} at most."
        yield Finding("note", message)


def check_fetched_head(head: HeadPlan, copy: Path | None = None) -> Iterator[Finding]:
    """Check the head's tensors, in `copy` if it is given. A pickle needs torch, so the server checks that instead."""
    files = head.checkpoint
    if head.has_files:
        yield from _check_files(head, [copy / name for name in files.weight_files] if copy else files.fetch_weights())
    else:
        stored = shapes_in(files.fetch_weights())
        yield from _check_tensors(head, {own: stored[name] for own, name in head.stored_names(stored).items()})


def holds_head(head: HeadPlan, folder: Path) -> bool:
    """Whether a folder that was made earlier or elsewhere has this head's config and weights."""
    weights = weight_files(folder)
    return bool(weights and (folder / "config.json").is_file()) and not any(_check_files(head, weights))


def _check_spec(head: HeadPlan, target: ModelPlan) -> Iterator[Finding]:
    unlike = head.spec.unlike(target.spec)
    # MTP layers are part of the target's checkpoint, and so are quantized as it is.
    inherited = {"dtype": target.spec.dtype, "device": target.spec.device} | (
        {} if head.has_files else {"quantization": target.quantization}
    )
    for key, field in ModelSpec.model_fields.items():
        value = getattr(head.spec, key)
        if key in unlike or (key not in _ACCEPTED_KEYS and value not in (field.default, "none", inherited.get(key))):
            message = (
                f"draft.{key} is {value}, but a head takes its device and its type from the target, "
                "and has no other settings."
            )
            yield Finding("error", message, "Remove it.")
    if head.spec.revision and not head.has_files:
        yield Finding("error", "draft.revision is set, but an MTP head is inside the target.", "Remove it.")


def _check_built_in(head: HeadPlan, target: ModelPlan) -> Iterator[Finding]:
    if not head.layers:
        message = f"draft.method is mtp, but the config of the {target.label} has no {' or '.join(MTP_KEYS[:2])}."
        yield Finding("error", message, "It has no MTP layers, so name a head or a draft model in draft.model.")
    elif lacks_head_tensors(target.checkpoint, head.layers):
        yield Finding(
            "error",
            f"The config of the {target.label} describes {HEAD_NAMES[head.method]} layers, but its weights lack them.",
            "Fine-tuning, quantizing and transformers' save_pretrained often drop them. Name a checkpoint that has "
            "them, name a head or a draft model in draft.model, or remove `draft`.",
        )


def _mismatches(head: HeadPlan, shape: HeadShape | FamilyHead, target: ModelPlan) -> Iterator[str]:
    described = head.config or head.family
    assert described
    checkpoint, layers = target.checkpoint, sizes_of(target.checkpoint).layers
    if shape.target_hidden_size != (width := checkpoint.setting("hidden_size", "n_embd", "d_model")):
        yield f"reads hidden states of width {shape.target_hidden_size}, but the {target.label} has {width}"
    if shape.vocab_size != checkpoint.vocab_size:
        yield f"is for a vocabulary of {shape.vocab_size} tokens, but the {target.label} has {checkpoint.vocab_size}"
    elif shape.draft_vocab_size > shape.vocab_size:
        yield f"has draft_vocab_size = {shape.draft_vocab_size}, which is more than the target's {shape.vocab_size}"
    if described.target_layers not in (None, layers):
        yield f"is for a target of {described.target_layers} layers, but the {target.label} has {layers}"
    elif not all(0 <= tap <= layers for tap in shape.taps):
        yield f"reads the input of the layers {shape.taps}, counted from 0, but the {target.label} has {layers} layers"
    if head.family:
        yield from head.family.mismatches(checkpoint)


def _check_name(head: HeadPlan, target: ModelPlan) -> Iterator[Finding]:
    """Warn if the head names another target."""
    assert head.config
    named, ours = head.config.target_name, (target.spec.model, target.checkpoint.config.get("_name_or_path"))
    if named and not any(is_same_name(named, str(name)) for name in ours):
        yield Finding(
            "warning",
            f"The {head.label} was trained for {named!r}, and the target is {target.checkpoint.name}.",
            "The answers will be right, but unless that is the same model or a quantized copy, few drafts may be. "
            "`specserve tune` measures it.",
        )


def _check_files(head: HeadPlan, paths: Sequence[Path]) -> Iterator[Finding]:
    yield from _check_tensors(head, shapes_in(path for path in paths if path.suffix == ".safetensors"))


def _check_tensors(head: HeadPlan, stored: Mapping[str, Sequence[int]]) -> Iterator[Finding]:
    outline = head.computed_shape or head.family
    for fault in islice(outline.faults(stored), _SHOWN_FAULTS) if outline and stored else ():
        yield Finding("error", f"The {head.label} {fault}.", "Mend its config.json, or choose another head.")
