"""Tells TensorRT-LLM how to speculate. Its config classes differ between releases, so their fields are inspected."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from tensorrt_llm import llmapi

from ...api.heads import HEAD_NAMES, HeadEntry
from ...api.manifest import Manifest, RepositoryError
from ...api.results import DraftSource
from ..delegation import draft_schedule
from . import HeadSettings, LlmApiSettings, captured_layers
from .releases import Model, installed_release

log = logging.getLogger(__name__)

_NGRAM_SIZE = 4
_BLOCK_HEADS = ("dflash", "dspark")
_GREEDY_DRAFTS = "_allow_greedy_draft_tokens"

_Choice = tuple[Any, dict[str, Any]]  # a config class, and its own fields


class SpeculationSetup:
    """The speculative decoding config for a repository on this release, and what follows from that choice."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._root, self._manifest, self.release = root, manifest, installed_release()
        self._settings = manifest.target.settings_as(LlmApiSettings)
        config = json.loads((root / manifest.target.path / "config.json").read_bytes())
        self.target = Model(config, self._settings.is_recurrent)
        self._require("The target", self.release.lacks_for_model(self.target))
        self._require("engine_args", self.release.lacks_for_arguments(self._settings.engine_args))
        self._is_1_2 = self.release.version.startswith("1.2.")
        self.source: DraftSource = "model" if manifest.draft or manifest.head else "lookup"
        self.length = manifest.max_draft_tokens  # the longest draft, or 0 if it never speculates
        self.schedule: dict[int, int] = {}  # the length for up to so many requests; empty if the length is fixed
        self.config: Any = None
        if choice := self._choose():
            self.config = self._configure(*choice)
        else:
            self.length = 0

    @property
    def in_one_engine(self) -> bool:
        """Whether it drafts and samples inside the target's own pass, where its sampler supports fewer options."""
        if self._manifest.draft:
            return not self._is_1_2
        return bool(self.length) and not isinstance(self.config, getattr(llmapi, "NGramDecodingConfig", ()))

    @property
    def overlaps_steps(self) -> bool:
        """Upstream runs a draft model and its n-gram drafter only without the overlap scheduler."""
        return not self.length or (self.in_one_engine and not self._manifest.draft)

    @property
    def may_reuse_blocks(self) -> bool:
        """Upstream tests a draft model only without block reuse, and a block head would have no context for a prefix.

        A recurrent model can start from a prefix only if it is told where to keep snapshots of its state.
        """
        if self.target.is_recurrent and "mamba_state_config" not in self._further("kv_cache_config"):
            return False
        return not self._manifest.draft and not (self._manifest.head and self._manifest.head.method in _BLOCK_HEADS)

    @property
    def sampling_fault(self) -> str:
        """What this release would get wrong in a sampled request, as a clause. It is empty if there is nothing."""
        release = f"TensorRT-LLM {self.release.version}"
        if self._is_1_2 and self._manifest.draft and not hasattr(self.config, _GREEDY_DRAFTS):
            return "TensorRT-LLM 1.2 samples with a bias when it has a draft model"
        if self.in_one_engine and self._is_1_2 and "allow_advanced_sampling" not in type(self.config).model_fields:
            return f"{release} decodes greedily when it has a head"
        if self.in_one_engine and "frozen_seed" in self.release.features:
            return f"{release} draws the same random numbers in every step when it speculates in one engine"
        return ""

    def length_for(self, requests: int) -> int:
        if not self.schedule:
            return self.length
        return next((length for most, length in self.schedule.items() if requests <= most), 0)

    @property
    def _has_assistant(self) -> bool:
        """Upstream runs a Gemma's assistant only at a fixed length, and with no lookup beside it."""
        return bool((head := self._manifest.head) and head.method == "mtp" and head.path)

    def _further(self, section: str) -> dict[str, Any]:
        return dict(self._settings.engine_args.get(section, {}))

    def _require(self, subject: str, lacking: Iterator[str]) -> None:
        """A repository may have been built where another release was installed, or none."""
        if needs := " and ".join(lacking):
            raise RepositoryError(
                f"{subject} needs {needs}, which TensorRT-LLM {self.release.version} lacks. Serve it with another "
                "release, or run `specserve check` on its recipe here to see which backend runs it."
            )

    def _choose(self) -> _Choice | None:
        if head := self._manifest.head:
            return self._head(head)
        if draft := self._manifest.draft:
            self._require("The draft", self.release.lacks_for_draft(self.target))
            return llmapi.DraftTargetDecodingConfig, self._folder(llmapi.DraftTargetDecodingConfig, draft.path)
        return self._lookup() if self._manifest.prompt_lookup else None

    def _lookup(self) -> _Choice | None:
        """Each kind of lookup has a shared pool. It is turned off, so that no request drafts from another's text."""
        if self.release.has_lookup_for(self.target):
            if hasattr(llmapi, "SADecodingConfig") and self.release.is_host(self.target):
                return llmapi.SADecodingConfig, _private(llmapi.SADecodingConfig)
            if hasattr(llmapi, "NGramDecodingConfig"):
                return llmapi.NGramDecodingConfig, {"max_matching_ngram_size": _NGRAM_SIZE, "is_public_pool": False}
        log.warning("Prompt lookup is off, because TensorRT-LLM %s has none for this model.", self.release.version)
        return None

    def _head(self, head: HeadEntry) -> _Choice:
        settings = TypeAdapter(HeadSettings).validate_python(head.settings)
        self._require(f"The {HEAD_NAMES[head.method]} head", self.release.lacks_for_head(head, settings, self.target))
        self.length = min(self.length, settings.longest_draft or self.length)
        fields: dict[str, Any]
        if head.method == "dspark":
            # It reads its taps from the head's config, or from the target's if that is where its stages are.
            kind = llmapi.DSparkDecodingConfig
            fields = {"block_size": self.length} | self._folder(kind, self._manifest.target.path)
        elif not head.shape:
            kind = llmapi.MTPDecodingConfig
            # In releases with this field, num_nextn_predict_layers sets the draft length, and max_draft_len does not.
            is_length = "num_nextn_predict_layers_from_model_config" in kind.model_fields
            fields = {"num_nextn_predict_layers": self.length} if is_length else {}
        elif head.method == "dflash":
            kind = llmapi.DFlashDecodingConfig
            fields = {"target_layer_ids": captured_layers(head.shape), "mask_token_id": head.shape.mask_token_id}
        else:
            kind = getattr(llmapi, "Eagle3DecodingConfig", None) or llmapi.EagleDecodingConfig
            fields = {"eagle3_layers_to_capture": set(captured_layers(head.shape))}
        if self._manifest.prompt_lookup and "sa_config" in kind.model_fields and not self._has_assistant:
            fields["sa_config"] = llmapi.SAEnhancerConfig(**_private(llmapi.SAEnhancerConfig))
        return kind, fields | (self._folder(kind, head.path) if head.path else {})

    def _folder(self, kind: Any, path: str) -> dict[str, Any]:
        name = "speculative_model" if "speculative_model" in kind.model_fields else "speculative_model_dir"
        return {name: str((self._root / path).absolute())}

    def _configure(self, kind: Any, fields: dict[str, Any]) -> Any:
        # In releases that have these switches, leaving them off makes sampled requests greedy or drops their penalties.
        fields |= {name: True for name in ("allow_advanced_sampling", "enable_penalty") if name in kind.model_fields}
        fields |= {"max_draft_len": self.length} | self._further("speculative_config")
        config = kind(**fields, **self._back_off(kind(**fields)))
        if self._manifest.draft and hasattr(config, _GREEDY_DRAFTS):
            # 1.2 drafts greedily and then accepts as if it had sampled, which favours the draft's tokens heavily.
            # With this off the draft does sample, at the cost of a launch for each of its tokens.
            setattr(config, _GREEDY_DRAFTS, False)
        return config

    def _back_off(self, config: Any) -> dict[str, Any]:
        """The settings that shorten drafts under load. Every mode accepts them, but most modes of 1.2 ignore them.

        The draft model of 1.2 obeys them, but then runs rejection sampling on the padding of each shortened draft.
        """
        schedule = draft_schedule(self.length, self._manifest.max_batch_size, self._settings.verified_tokens)
        if not schedule or self._has_assistant:
            return {}
        if isinstance(config, getattr(llmapi, "NGramDecodingConfig", ())):
            # It pads a short draft to the full length, so only turning it off saves anything.
            self.schedule = {min(schedule): self.length}
            return {"max_concurrency": min(schedule)}
        if getattr(config.spec_dec_mode, "support_dynamic_draft_len", bool)():
            self.schedule = schedule
            return {"draft_len_schedule": schedule}
        return {}


def _private(kind: Any) -> dict[str, Any]:
    return {"enable_global_pool": False} if "enable_global_pool" in kind.model_fields else {}
