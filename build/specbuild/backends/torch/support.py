"""Which checkpoints transformers loads as they are meant. Where possible, transformers itself is asked."""

from collections.abc import Iterator
from importlib.util import find_spec

from specserve.machine.gpu_catalog import Gpu

from ...errors import Finding
from ...models.checkpoint.quantization import StoredQuantization
from ...models.config import FAMILIES
from ...models.features import Refusal, has_untrusted_code, unfit_for_speculation
from ...models.plan import ModelPlan, Plan


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    checkpoint = model.checkpoint
    if unfit := list(unfit_for_speculation(model)):
        yield from unfit
    elif "AutoModelForCausalLM" not in (checkpoint.config.get("auto_map") or {}) and not _is_known(model):
        from transformers import __version__

        yield Refusal(
            f"is a {checkpoint.architecture} (model_type {checkpoint.config.get('model_type')!r}), "
            f"which transformers {__version__} does not load as a language model",
            "If a later release does, upgrade it.",
        )
    # transformers would load these numbers without their scales, with a warning at most.
    if (stored := checkpoint.quantization) and (
        stored.algorithm or "quantization_config" not in checkpoint.text_config
    ):
        yield Refusal(f"is quantized by {stored.label}, which transformers does not read")


def head_refusals(plan: Plan) -> Iterator[Refusal]:
    """This backend runs every head that a `HeadShape` can describe."""
    yield from ()


def check_own_code(model: ModelPlan) -> Iterator[Finding]:
    """Without its own code, transformers would run the class of its model_type, which may compute another model."""
    kind = model.checkpoint.config.get("model_type")
    # The code that Phi-3 is published with is the same model as transformers' own.
    if not has_untrusted_code(model) or kind == "phi3":
        return
    message = f"The {model.label} has Python code of its own (auto_map)"
    trust = f"Read that code and set {model.role}.trust_remote_code: true"
    if not _is_known(model):
        yield Finding("error", f"{message}, and transformers has no {kind} to run in its place.", f"{trust}.")
    elif "trust_remote_code" not in model.spec.model_fields_set:
        yield Finding(
            "error",
            f"{message}, which may compute another model than transformers' own {kind}.",
            f"{trust}. If you know that the two are the same, set it to false.",
        )


def _is_known(model: ModelPlan) -> bool:
    kind = model.checkpoint.config.get("model_type")
    if str(kind) in FAMILIES:  # Most recipes return here, which avoids a slow import.
        return True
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
        return bool(find_spec("triton") and find_spec("kernels"))
    return stored.method != "compressed-tensors"
