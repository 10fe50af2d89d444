"""Tells a head from a language model by its small files. A head has no tokenizer, and may call itself a Llama."""

from typing import Literal, cast

from specserve.runtime.api.errors import brief
from specserve.runtime.api.heads import HEAD_NAMES, HeadMethod

from ...errors import RecipeError
from ..checkpoint import CheckpointFiles
from ..checkpoint.sources import Source
from ..config import Config, check_types

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
# DSpark heads whose layers are not Qwen3's, but those of their target's family.
_FAMILY_DSPARKS = {
    *("Gemma4DSparkModel", "K3DSparkModel", "CohereDSparkModel"),
    *("MuseSparkDSparkModel", "DSparkMiniMaxDraftModel"),
}
_OTHER_KINDS = {
    "eagle": "EAGLE-1 or EAGLE-2",
    "medusa": "Medusa",
    "dflash2": "DFlash 2",
    "peagle": "P-EAGLE",
    "mtp": "MTP in a checkpoint of its own, other than a Gemma 4 assistant",
    "mlp_speculator": "an MLP speculator",
}
# A kind is recognized by one of these keys, or by its name in the class. The first match decides, because a kind that
# extends another keeps its keys.
_MARKER_KEYS = {
    "medusa": ("medusa_num_heads",),
    "mlp_speculator": ("n_predict",),
    "dspark": ("markov_rank",),
    "dflash2": ("selector_rank", "conv_group_size"),
    "dflash": ("dflash_config",),
    "peagle": (),
    "eagle3": ("eagle_config",),
}


class HeadCheckpoint(CheckpointFiles):
    def __init__(self, source: Source, method: HeadMethod) -> None:
        super().__init__(source, pickles=True)  # The first EAGLE-3 heads were published only as pickles.
        self.method = method
        self.config = self.read_json("config.json")
        self.layout: Literal["original", "speculators"] = (
            "speculators" if "speculators_model_type" in self.config else "original"
        )
        classes = self.config.get("architectures") or ()
        self.is_of_a_family = method == "mtp" or (method == "dspark" and not _FAMILY_DSPARKS.isdisjoint(classes))
        # DeepSpec saves its DFlash heads as DSpark heads without the Markov part, and they keep DSpark's block.
        self.has_dspark_block = _named_kind(self.config) == "dspark"


def open_head(source: Source, method: str) -> HeadCheckpoint | None:
    """Open the checkpoint as a head, or return None if it is a draft model. `method` is the recipe's draft.method."""
    kind = _kind_of(files := CheckpointFiles(source))
    if kind and (kind not in HEAD_NAMES or (kind == "mtp" and not _is_assistant(files))):
        raise RecipeError(
            f"{source.name} is a draft head of a kind that specserve does not run: "
            f"{_OTHER_KINDS.get(kind) or brief(kind)}. Choose an EAGLE-3, DFlash or DSpark head, or a draft model."
        )
    if kind and method not in ("auto", kind):
        raise RecipeError(
            f"draft.method is {method}, but the checkpoint of {source.name} is that of a head for "
            f"{HEAD_NAMES[kind]}. Remove the key, or set it to {kind}."
        )
    if not kind and method == "mtp":
        raise RecipeError(
            f"draft.method is mtp, but {source.name} is not a Gemma 4 assistant, and any other MTP head is inside the "
            "target. Remove draft.model to use that head, or draft.method to use this checkpoint as a draft model."
        )
    if not kind and method == "auto" and _may_be_a_head(files):
        raise RecipeError(
            f"{source.name} has one layer and no tokenizer, and its tensors cannot be read without fetching them. "
            "If it is an EAGLE-3 head, set draft.method to eagle3. If it is a model, put its tokenizer beside it."
        )
    return HeadCheckpoint(source, cast(HeadMethod, kind or method)) if (kind or method) in HEAD_NAMES else None


def refuse_head_as_target(source: Source) -> None:
    """A whole model may hold a head's keys too, but then it has a tokenizer. So has an assistant, though."""
    files = CheckpointFiles(source)
    if _is_assistant(files) or ("tokenizer.json" not in source.files and _kind_of(files)):
        raise RecipeError(
            f"{source.name} is a draft head, which cannot answer on its own. "
            "Put it in draft.model, and the model that it was trained for in target.model."
        )


def _may_be_a_head(files: CheckpointFiles) -> bool:
    has_tokenizer = any(name.startswith(("tokenizer", "vocab")) for name in files.source.files)
    return (
        not has_tokenizer and files.read_json("config.json").get("num_hidden_layers") == 1 and not files.tensor_shapes
    )


def _is_assistant(files: CheckpointFiles) -> bool:
    return files.read_json("config.json").get("model_type") in _ASSISTANTS


def _with_method_keys(config: Config) -> Config:
    inner = config.get("dflash_config")
    return config | (inner if isinstance(inner, dict) else {})


def _named_kind(config: Config) -> str | None:
    if kind := config.get("speculators_model_type"):
        return str(kind)
    keys = {key for key, value in _with_method_keys(config).items() if value}
    classes = " ".join(config.get("architectures") or ()).lower()
    for kind, markers in _MARKER_KEYS.items():
        if keys.intersection(markers) or kind in classes:
            return kind
    return "eagle3" if "draft_vocab_size" in keys else None  # Most later kinds trim the vocabulary too.


def _kind_of(files: CheckpointFiles) -> str | None:
    config = files.read_json("config.json")
    check_types(config, files.name)
    if _is_assistant(files):
        return "mtp"
    if kind := _named_kind(config):
        return "dflash" if kind == "dspark" and _with_method_keys(config).get("markov_rank") == 0 else kind
    if config.get("num_hidden_layers") != 1:
        return None
    names = [name.removeprefix("model.") for name in files.tensor_shapes]
    if any(name.startswith("midlayer.") or name == "layers.0.hidden_norm.weight" for name in names):
        return "eagle3"
    return "eagle" if "fc.weight" in names or "eagle" in str(config.get("architectures")).lower() else None
