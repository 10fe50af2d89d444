"""The record that describes a backend. Code outside a backend's folders asks the record, and never the name."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from ..api.errors import UnsupportedOption, brief
from ..api.heads import HeadMethod
from ..api.manifest import Manifest
from ..api.options import GRAMMAR_OPTIONS, OPTIONS, Options
from ..api.results import DraftSource, ModelInfo
from .hosting import Fact, Job, Launch, Machine, launch_plainly

if TYPE_CHECKING:
    from ..engine.blocks import CacheUsage
    from ..text.bridge.pair import Bridge

# The text layer implements these options, so every backend has them.
_TEXT_OPTIONS = (
    *("max_tokens", "stop", "end_id", "input_ids", "stop_token_ids", "add_special_tokens", "skip_special_tokens"),
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("chat_template_kwargs", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
)
# Every backend supports these options.
USUAL_OPTIONS = (
    *_TEXT_OPTIONS,
    *GRAMMAR_OPTIONS,
    *("temperature", "top_k", "top_p", "seed", "draft_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# An engine with a complete sampler and a prefix cache supports these options.
FULL_OPTIONS = (
    *USUAL_OPTIONS,
    *("min_tokens", "reuse_prefix", "min_p", "logit_bias", "penalize_prompt", "logprobs", "prompt_logprobs"),
    "cache_salt",
)
IN_PROCESS_OPTIONS = (*FULL_OPTIONS, "prediction")  # Only our own speculation loop can follow a prediction.


@dataclass(frozen=True)
class Backend:
    name: str  # It also names the backend's folders and its extra.
    image: str  # the default image for `specserve deploy`
    quantizations: tuple[str, ...]
    # The request options that it takes. Any other is refused by name, and it may refuse some values of these too.
    options: tuple[str, ...]
    device: Literal["cpu", "gpu", "any"]
    # What it needs of a machine, for `doctor`, `build` and `serve`. They check for its extra and for Triton themselves.
    check_machine: Callable[[Machine, Job], Iterable[Fact]] = lambda machine, job: ()
    # It is given the GPUs that the models are on, and the most requests that one instance of the public model runs.
    launch: Callable[[Machine, Sequence[int], int], Launch] = launch_plainly
    needs: tuple[str, ...] = ()  # the general facts of `doctor` that it also depends on, such as `torch` or `GPUs`
    entrypoint: str | None = None  # a script in its image, through which a pod must run every command
    # A draft's default quantization, which cannot change an answer. A target's default is always `none`.
    draft_quantization: str = "none"
    draft_methods: tuple[DraftSource | HeadMethod, ...] = ("model", "lookup")
    # The options that it takes with some values or releases only. A checkpoint's defaults for them are not used.
    doubtful_options: tuple[str, ...] = ()
    model_keys: tuple[str, ...] = ()  # the keys of `target` and `draft` that not every backend has
    recipe_keys: tuple[str, ...] = ()  # the same among a recipe's top-level keys
    modules: tuple[str, ...] = ()  # the Python modules that its extra provides; empty if its image has them

    in_process: bool = False  # It runs without Triton too, under our own scheduler.
    # A token's logits are the same bits whatever shares its pass. With None, each server finds that out as it starts.
    exact: bool | None = False
    plans_rounds: bool = True  # If false, every request gets the recipe's draft length.
    quantizes: bool = True  # If false, a recipe's `quantization` can only name the checkpoint's own.
    builds_engines: bool = False  # If false, it loads the checkpoint's own files.
    loads_with_transformers: bool = False  # It reads pickles, and any quantized format that transformers does.
    max_instances: int = 1  # of the public model; each one would hold its own weights on most backends
    # The CPU cores that a server keeps busy, from each model's ranks (the target's first) and the number of instances.
    # It is 0 for a backend that makes do with any number.
    busy_cores: Callable[[Sequence[int], int], int] = lambda ranks, instances: 0

    @property
    def builds_on_gpu(self) -> bool:
        return self.builds_engines and self.device == "gpu"

    def check_options(self, options: Options) -> None:
        for name, option in OPTIONS.items():
            if name not in self.options and (value := getattr(options, name)) != option.default:
                raise UnsupportedOption(
                    f"{name} is {brief(value)}, which the {self.name} backend cannot honour. "
                    "Leave it out, or use another backend.",
                    param=name,
                )

    def describe(self, info: ModelInfo) -> ModelInfo:
        """Add what a client needs to know about this backend."""
        # An older repository may have stored a default that this release could refuse.
        stored = info.generation_defaults
        defaults = stored and {name: value for name, value in stored.items() if name not in self.doubtful_options}
        return replace(
            info, options=self.options, exact=self.exact, plans_rounds=self.plans_rounds, generation_defaults=defaults
        )

    def loader(self) -> ModuleType:
        """The backend's `loading` module, which imports its libraries.

        An in-process backend has `load_runner(folder, entry, slots)` there. If it runs heads, that also takes
        `taps`, and there is `load_head(folder, entry, target)`. Any other backend has `load_source(serving)`,
        and one that takes `nodes` also has `follow(root, manifest, node, environment)`.
        """
        return importlib.import_module(f"..{self.name}.loading", __name__)


@dataclass(frozen=True)
class Serving:
    """What a backend is given to load a repository."""

    root: Path
    manifest: Manifest
    triton: Any  # the `triton_python_backend_utils` module, or None outside a server
    on_fallback: Callable[[], None]  # called when a request goes on without its draft model
    shared: Path | None = None  # a folder that all instances of the public model see, if there is one
    # A backend whose instances share their slots tells this how many of this instance's requests wait for one.
    on_waiting: Callable[[int], None] = lambda _: None
    # A backend that can see a KV cache gives this its role, `target` or `draft`, and a way to ask for its usage.
    on_cache: Callable[[str, Callable[[], "CacheUsage"]], None] = lambda *_: None
    bridge: "Bridge | None" = None  # to a draft model that has another tokenizer
