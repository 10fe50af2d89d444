"""Which checkpoints transformers loads as they are meant. Where possible, transformers itself is asked."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from typing import Any

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.backends.torch import recurrent_obstacle

from ...errors import Finding
from ...models import stored_tensors
from ...models.architecture import unsupported_rope
from ...models.checkpoint.quantization import StoredQuantization
from ...models.config import FAMILIES
from ...models.features import Refusal, has_untrusted_code, not_a_decoder, recurrent_state, unreadable, unusual_features
from ...models.heads import own_faults
from ...models.plan import ModelPlan, Plan
from ...models.tensor_shapes import MIXTURES
from . import dry_load

# These layers cache keys and values, or nothing. "mlp" and "moe" have no attention.
_CACHED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "dummy", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
# The decoders whose recurrent layers keep their states in transformers' cache, and give them in the middle of a pass.
# Nothing in a config shows that. Zamba 1 and ZAYA do only the first, and RWKV, xLSTM and MiniMax-Text do neither.
RECURRENT_FAMILIES = {
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lara_mini", "olmo_hybrid", "kimi_linear", "bailing_hybrid"),
    *("lfm2", "lfm2_moe", "lfm3"),
    *("mamba2", "nemotron_h", "granitemoehybrid", "bamba", "falcon_h1", "zamba2", "mamba", "falcon_mamba", "jamba"),
}
# Only a forward pass shows these faults.
_UNFIT = {"cpmant": "attends to later tokens too", "pi05": "takes no text without an image"}


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint = model.checkpoint
    yield from list(not_a_decoder(model)) or islice(_model_refusals(model), 1)
    # transformers would load these numbers without their scales, with a warning at most.
    if (stored := checkpoint.quantization) and (
        stored.algorithm or "quantization_config" not in checkpoint.text_config
    ):
        yield Refusal(f"is quantized by {stored.label}, which transformers does not read")


def _model_refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint, what = model.checkpoint, f"is a {model.checkpoint.architecture}"
    yield from _cache_refusals(model, checkpoint.text_config)
    if _runs_own_code(model) or _has_plain_config(model):
        return  # Most recipes return here, which avoids a slow import.
    from transformers import __version__

    if not _is_known(model):
        yield Refusal(
            f"{what} (model_type {checkpoint.config.get('model_type')!r}), "
            f"which transformers {__version__} does not load as a language model",
            "If a later release does, upgrade it.",
        )
        return
    try:
        config = dry_load.read_config(checkpoint).get_text_config(decoder=True)
    except ImportError:  # The machine that serves may have the package that this one lacks.
        return
    except Exception as error:
        yield Refusal(f"has a config that transformers {__version__} refuses: {dry_load.summary(error)}")
        return
    yield from _cache_refusals(model, {key: getattr(config, key, None) for key in ("model_type", "layer_types")})
    for fault in (_UNFIT.get(checkpoint.config["model_type"]), *dry_load.call_faults(checkpoint)):
        if fault:
            yield Refusal(f"{what}, which {fault}")


def _cache_refusals(model: ModelPlan, config: dict[str, Any]) -> Iterator[Refusal]:
    """The published configs of sparse attention have no layer_types, but they do have its indexer's size."""
    signs = [kind for kind in config.get("layer_types") or () if kind not in _CACHED_LAYERS | _RECURRENT_LAYERS]
    for sign in signs + [key for key in ("index_topk", "compress_ratios") if config.get(key)]:
        yield Refusal(
            f"is a {model.checkpoint.architecture}, whose layers cache more than keys and values ({sign}), "
            "which the torch backend cannot roll back after a rejected draft"
        )
    if not (state := recurrent_state(config)):
        return
    what = f"is a {model.checkpoint.architecture}, which keeps a recurrent state ({state})"
    if str(config.get("model_type")) not in RECURRENT_FAMILIES:
        yield Refusal(f"{what}, and is not of a family in which the torch backend can roll that back after a draft")
    elif _runs_own_code(model) and _is_known(model):
        fix = f"Set {model.role}.trust_remote_code to false, and transformers' own class will run."
        yield Refusal(f"{what} that the torch backend cannot roll back in the checkpoint's own code", fix)
    elif obstacle := recurrent_obstacle():
        yield Refusal(f"{what}. The torch backend can roll it back, but {obstacle}", "Upgrade transformers.")


def is_recurrent(model: ModelPlan) -> bool:
    config = model.checkpoint.text_config
    return str(config.get("model_type")) in RECURRENT_FAMILIES or bool(recurrent_state(config))


def tensor_refusals(model: ModelPlan) -> Iterator[Refusal]:
    # transformers 4 ties the head to the embeddings even if it is the embeddings that are missing.
    reads = [each for each in stored_tensors.ANY_LAYOUT if each != "head only" or dry_load.is_transformers_5()]
    if refusals := list(stored_tensors.tensor_refusals(model, reads)):
        yield from refusals
    elif not (_is_usual(model) or _runs_own_code(model) or model.checkpoint.quantization):
        yield from filter(None, [dry_load.load_refusal(model.checkpoint)])


def _is_usual(model: ModelPlan) -> bool:
    """Whether every tensor has been compared already, so that transformers need not be imported."""
    shapes = stored_tensors.stored_shapes(model.checkpoint)
    is_dense = _has_plain_config(model) and model.architecture.family not in MIXTURES
    return is_dense and any(shapes.values()) and not stored_tensors.unusual_layouts(model)


def _has_plain_config(model: ModelPlan) -> bool:
    """Whether it has only keys that we have checked ourselves, and that every release of transformers takes."""
    if unreadable(model, "torch", FAMILIES):
        return False
    shape = model.architecture
    return not any([*unusual_features(model), *unsupported_rope(shape.rope), shape.hidden_size % shape.heads])


def _runs_own_code(model: ModelPlan) -> bool:
    """Whether the checkpoint's code would run, or must. A check never runs that code."""
    has_code = "AutoModelForCausalLM" in (model.checkpoint.config.get("auto_map") or {})
    return has_code and (model.spec.trust_remote_code or not _is_known(model))


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    """This backend runs every head that a `HeadShape` can describe."""
    assert plan.head
    yield from map(Refusal, islice(own_faults(plan.head), 1))


def check_own_code(model: ModelPlan) -> Iterator[Finding]:
    """Without its own code, transformers would run the class of its model_type, which may compute another model."""
    kind = model.checkpoint.config.get("model_type")
    if model.spec.trust_remote_code and _runs_own_code(model):
        message = f"The {model.label} runs Python code of its own, so only loading it shows whether it can be served."
        yield Finding("warning", message, "The server tests its KV cache as it starts.")
    # The code that Phi-3 is published with is the same model as transformers' own.
    if not has_untrusted_code(model) or kind == "phi3":
        return
    message = f"The {model.label} has Python code of its own (auto_map)"
    trust = f"Read that code and set {model.role}.trust_remote_code: true"
    if not _is_known(model):
        yield Finding("error", f"{message}, and transformers has no {kind} to run in its place.", f"{trust}.")
    elif "trust_remote_code" not in model.spec.model_fields_set:
        fix = f"{trust}. If you know that the two are the same, set it to false."
        if is_recurrent(model):
            fix = (
                "Only transformers' class can be rolled back after a rejected draft. "
                f"If you know that the two are the same, set {model.role}.trust_remote_code to false."
            )
        yield Finding("error", f"{message}, which may compute another model than transformers' own {kind}.", fix)


def _is_known(model: ModelPlan) -> bool:
    kind = model.checkpoint.config.get("model_type")
    if str(kind) in FAMILIES:  # Most recipes return here, which avoids a slow import.
        return True
    if not find_spec("torch"):  # transformers then lists only its configs.
        from transformers import CONFIG_MAPPING

        return str(kind) in CONFIG_MAPPING
    from transformers.models.auto import modeling_auto as auto

    return str(kind) in {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def check_quantizer(model: ModelPlan, stored: StoredQuantization) -> Iterator[Finding]:
    """Most quantized formats need a further package, and some a GPU."""
    what = f"The {model.label} is quantized by {stored.label}"
    if not find_spec("torch"):
        fix = "Run `specserve check` where it will be served."
        yield Finding("warning", f"{what}, and without torch it is unchecked whether transformers can load that.", fix)
        return
    from transformers.quantizers import AutoHfQuantizer

    quantizer = None
    try:
        quantizer = AutoHfQuantizer.from_config(dict(stored.settings), pre_quantized=True)
        quantizer.validate_environment(device_map={"": "cpu" if model.spec.device == "cpu" else 0})
    except Exception as error:
        reason = str(error).strip().rstrip(".")
        if quantizer is None or isinstance(error, ImportError):
            fix = "Otherwise name the original checkpoint."
            yield Finding("error", f"{what}, which transformers cannot load here: {reason}.", fix)
        else:  # The machine that serves may have the GPU that this one lacks.
            yield Finding("warning", f"{what}, which would not load on this machine: {reason}.")


def stays_quantized(stored: StoredQuantization, gpu: Gpu | None) -> bool:
    """Where it has no kernel for a format, transformers expands the weights to 16 bits."""
    if stored.method == "fp8":
        return gpu is None or gpu.sm >= 89
    if stored.method == "mxfp4":
        return bool((gpu is None or gpu.sm >= 75) and find_spec("triton") and find_spec("kernels"))
    return stored.method != "compressed-tensors"
