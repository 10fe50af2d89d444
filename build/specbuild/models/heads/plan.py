"""A recipe's head, with its config read and its defaults filled in."""

from dataclasses import dataclass
from typing import Any, Literal

from specserve.runtime.api.heads import HEAD_NAMES, HeadEntry, HeadMethod, HeadShape
from specserve.runtime.api.options import MAX_DRAFT_TOKENS
from specserve.runtime.backends import BACKENDS

from ...recipe import ModelSpec, Recipe
from ..checkpoint import CheckpointFiles
from ..model_plan import ModelPlan
from ..sizes import sizes_of
from .configs import HeadConfig
from .recognition import HeadCheckpoint

MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_FIXED_LENGTH = 3  # Heads that take a pass for each token are trained for about this many.


@dataclass(frozen=True)
class HeadPlan:
    method: HeadMethod
    spec: ModelSpec
    checkpoint: CheckpointFiles  # for MTP, the target's
    max_seq_len: int
    layers: int
    layout: Literal["original", "speculators"] = "original"
    config: HeadConfig | None = None  # MTP has neither this nor a shape.
    shape: HeadShape | None = None

    @property
    def label(self) -> str:
        return f"{HEAD_NAMES[self.method]} head {'' if self.shape else 'of '}{self.checkpoint.name}"

    @property
    def summary(self) -> str:
        layers = f"{self.layers} layer{'s' * (self.layers != 1)}"
        if not (shape := self.shape):
            return layers
        block = f", {shape.block_tokens} tokens in a pass" if shape.block_tokens else ""
        return (
            f"{layers}, {shape.draft_vocab_size} tokens to draft from{block}, "
            f"reads the input of the target's layers {shape.taps}"
        )

    def manifest_entry(self, path: str | None, settings: dict[str, Any]) -> HeadEntry:
        name, commit = self.spec.short_name or "the target's own", self.checkpoint.source.commit
        return HeadEntry(name, commit, self.method, path, self.shape, self.max_seq_len, settings)


def plan_head(spec: ModelSpec, checkpoint: HeadCheckpoint, target: ModelPlan) -> HeadPlan:
    """A head's max_position_embeddings is only the length that it was trained at, so that sets no limit."""
    config, length = HeadConfig(checkpoint), min(target.max_seq_len, spec.max_seq_len or target.max_seq_len)
    shape = config.shape(sizes_of(target.checkpoint).layers)
    return HeadPlan(checkpoint.method, spec, checkpoint, length, shape.layers, checkpoint.layout, config, shape)


def plan_mtp(spec: ModelSpec, target: ModelPlan) -> HeadPlan:
    length = min(target.max_seq_len, spec.max_seq_len or target.max_seq_len)
    return HeadPlan("mtp", spec, target.checkpoint, length, target.checkpoint.setting(*MTP_KEYS) or 0)


def with_draft_length(recipe: Recipe, head: HeadPlan) -> Recipe:
    """Unless the recipe sets a length, a block is used whole, and a backend that never adapts drafts a short chain."""
    length = head.shape and head.shape.block_tokens
    if not length and not BACKENDS[recipe.backend].plans_rounds:
        length = _FIXED_LENGTH
    if not length or "max_draft_tokens" in recipe.speculation.model_fields_set:
        return recipe
    speculation = recipe.speculation.model_copy(update={"max_draft_tokens": min(length, MAX_DRAFT_TOKENS)})
    return recipe.model_copy(update={"speculation": speculation})
