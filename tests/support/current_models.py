"""Tiny random checkpoints of the families that people deploy today, with the published config keys and tensor names.

Each has every kind of layer that its family has, and head sizes that vLLM's kernels take. The weights are float32, even
where the published ones are quantized. Their greedy tokens are never control tokens.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import current_configs as configs
from .checkpoints import END, EOT, START, write_tokenizer

HIDDEN = configs.SHAPE["hidden_size"]


def _layer(tensors, prefix, new_prefix):
    """One layer's tensors under another name, each reversed along its last axis so that the copy differs."""
    found = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    assert found, prefix
    return {new_prefix + name.removeprefix(prefix): tensor.flip(-1) for name, tensor in found.items()}


def _norms(prefix, *names, value=1.0):
    return {f"{prefix}{name}.weight": torch.full([HIDDEN], value) for name in names}


def _joiner():
    """An MTP head's first matrix, which reads a token's embedding and then the target's state.

    This one mostly passes the embedding on. The target's choice depends mostly on that too, so the head often agrees.
    """
    return torch.cat([4 * torch.eye(HIDDEN), 0.03 * torch.randn(HIDDEN, HIDDEN)], dim=1)


def _qwen_tensors(tensors):
    head = _layer(tensors, "model.language_model.layers.3.", "mtp.layers.0.") | {"mtp.fc.weight": _joiner()}
    head |= _norms("mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", value=0.0)  # Qwen3.5 adds 1 to these.
    head["mtp.norm.weight"] = tensors["model.language_model.norm.weight"]
    # The target's experts are published as two stacks for each layer, and the head's one by one.
    for name in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        experts = name.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(configs.EXPERTS)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}
    if (stack := head.pop("mtp.layers.0.mlp.experts.gate_up_proj", None)) is not None:
        parts = dict(zip(("gate", "up"), stack.chunk(2, dim=1), strict=True))
        parts["down"] = head.pop("mtp.layers.0.mlp.experts.down_proj")
        for part, matrices in parts.items():
            head |= {f"mtp.layers.0.mlp.experts.{i}.{part}_proj.weight": one for i, one in enumerate(matrices)}
    return tensors | head


def _nemotron_tensors(tensors):
    head = _layer(tensors, "backbone.layers.2.", "mtp.layers.0.") | _layer(
        tensors, "backbone.layers.1.", "mtp.layers.1."
    )
    head |= _norms("mtp.layers.0.", "enorm", "hnorm") | {"mtp.layers.0.eh_proj.weight": _joiner()}
    return tensors | head | {"mtp.layers.1.final_layernorm.weight": tensors["backbone.norm_f.weight"]}


def _glm_tensors(tensors):
    head = _layer(tensors, "model.layers.1.", "model.layers.2.") | _norms("model.layers.2.", "enorm", "hnorm")
    head["model.layers.2.eh_proj.weight"] = _joiner()
    return tensors | head | {"model.layers.2.shared_head.norm.weight": tensors["model.norm.weight"]}


def _deepseek_tensors(tensors):
    # transformers restores only some of the published names when it saves.
    names = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", ".attn.norm": ".attn.kv_norm"}
    for saved, published in names.items():
        tensors = {name.replace(saved, published): tensor for name, tensor in tensors.items()}
    head = _layer(tensors, "layers.3.", "mtp.0.") | _norms("mtp.0.", "enorm", "hnorm")
    head["mtp.0.e_proj.weight"], head["mtp.0.h_proj.weight"] = _joiner().chunk(2, dim=1)
    ends = ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")
    return tensors | head | {f"mtp.0.{name}": tensors[name] for name in ends}


@dataclass(frozen=True)
class Current:
    published: str  # the model's name on the hub
    architecture: str
    config: dict = field(repr=False)
    drafter: str | None = None  # "mtp" for a head inside the checkpoint, or "assistant"
    recurrent: bool = False
    finish_tensors: Callable[[dict], dict] = field(default=dict, repr=False)
    unpublished_keys: tuple[str, ...] = ()  # transformers saves these in place of the published ones

    @property
    def model_type(self):
        return self.config["model_type"]

    @property
    def multimodal(self):
        return "text_config" in self.config


CURRENT = {
    "qwen3.5": Current("Qwen/Qwen3.5-27B", "Qwen3_5ForConditionalGeneration", configs.QWEN, "mtp", True, _qwen_tensors),
    "qwen3.5-moe": Current(
        "Qwen/Qwen3.5-35B-A3B", "Qwen3_5MoeForConditionalGeneration", configs.QWEN_MOE, "mtp", True, _qwen_tensors
    ),
    "nemotron-3": Current(
        "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16",
        "NemotronHForCausalLM",
        configs.NEMOTRON,
        "mtp",
        True,
        _nemotron_tensors,
        ("layers_block_type", "mtp_layers_block_type", "time_step_limit"),
    ),
    "lfm2": Current("LiquidAI/LFM2-1.2B", "Lfm2ForCausalLM", configs.LFM2, recurrent=True),
    "glm-5": Current(
        "zai-org/GLM-5",
        "GlmMoeDsaForCausalLM",
        configs.GLM,
        "mtp",
        finish_tensors=_glm_tensors,
        unpublished_keys=("layer_types", "mlp_layer_types", "indexer_types"),
    ),
    "deepseek-v4": Current(
        "deepseek-ai/DeepSeek-V4-Flash",
        "DeepseekV4ForCausalLM",
        configs.DEEPSEEK,
        "mtp",
        finish_tensors=_deepseek_tensors,
        unpublished_keys=(
            "layer_types",
            "mlp_layer_types",
            "compress_rates",
            "rope_parameters",
            "partial_rotary_factor",
        ),
    ),
    "gemma-4": Current(
        "google/gemma-4-31B-it",
        "Gemma4ForConditionalGeneration",
        configs.GEMMA,
        "assistant",
        unpublished_keys=("per_layer_config",),
    ),
    "gpt-oss": Current("openai/gpt-oss-20b", "GptOssForCausalLM", configs.GPT_OSS),
    "llama-4": Current("meta-llama/Llama-4-Scout-17B-16E-Instruct", "Llama4ForConditionalGeneration", configs.LLAMA),
    "mistral-3": Current("mistralai/Ministral-3-8B-Instruct-2512", "Mistral3ForConditionalGeneration", configs.MISTRAL),
}
ASSISTANT = Current(
    "google/gemma-4-31B-it-assistant",
    "Gemma4AssistantForCausalLM",
    configs.ASSISTANT,
    unpublished_keys=("per_layer_config",),
)
# The small models that run in process, with their published sizes of a head, and what differs from the record's config.
SMALL = {
    "smollm3": (Current("HuggingFaceTB/SmolLM3-3B", "SmolLM3ForCausalLM", configs.SMOLLM3), {}),
    "phi-4-mini": (Current("microsoft/Phi-4-mini-instruct", "Phi3ForCausalLM", configs.PHI_4_MINI), {}),
    "gemma-3": (Current("google/gemma-3-1b-it", "Gemma3ForCausalLM", configs.GEMMA_3_TEXT), {}),
    "gemma-3 with a tower": (Current("google/gemma-3-4b-it", "Gemma3ForConditionalGeneration", configs.GEMMA_3), {}),
    "gemma-4": (CURRENT["gemma-4"], {"head_dim": 256, "global_head_dim": 512}),
    "gemma-4 e2b": (CURRENT["gemma-4"], configs.GEMMA_4_E2B),
    "gemma-4 unified": (Current("google/gemma-4-12B-it", "Gemma4UnifiedForCausalLM", configs.GEMMA_4_UNIFIED), {}),
    "qwen3.5": (CURRENT["qwen3.5"], configs.QWEN_HEADS),
    "lfm2": (CURRENT["lfm2"], {}),
    "lfm2 with biases": (CURRENT["lfm2"], {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
}


def write_current(folder, family, **changes):
    """Write one of `CURRENT`, and return transformers' model of it. `changes` go to the config of its decoder."""
    return _write(folder, CURRENT[family], changes)


def write_small(folder, name):
    """Write one of `SMALL`, and return transformers' model of it."""
    return _write(folder, *SMALL[name], soften=name.startswith("gemma-4"))


def write_assistant(folder, **changes):
    """Write the assistant that drafts for the "gemma-4" checkpoint, and return transformers' model of it."""
    return _write(folder, ASSISTANT, changes)


def _write(folder, record, changes, soften=False):
    given = copy.deepcopy(record.config)
    given.get("text_config", given).update(changes)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
    config._attn_implementation = "eager"
    model = getattr(transformers, record.architecture)(config).eval().requires_grad_(False)
    _randomize(model)
    for name, gain in model.named_parameters() if soften else ():
        if name.endswith("k_norm.weight"):  # Gemma 4 does not scale its scores, so with gains of 1 it is chaotic.
            gain *= 2 * len(gain) ** -0.5
    model.save_pretrained(write_tokenizer(folder))

    saved = json.loads((folder / "config.json").read_text())
    decoder = saved.get("text_config", saved)
    decoder |= given.get("text_config", given)
    for key in record.unpublished_keys:
        decoder.pop(key, None)
    (folder / "config.json").write_text(json.dumps(saved, indent=1))
    generation = {"bos_token_id": START, "eos_token_id": [END, EOT]}
    (folder / "generation_config.json").write_text(json.dumps(generation))

    if "vision_config" in given:
        processor = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[record.model_type]
        (folder / "processor_config.json").write_text(json.dumps({"processor_class": processor}))

    file = folder / "model.safetensors"
    tensors = record.finish_tensors(load_file(file))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    file.chmod(0o644)
    return model


def _randomize(model):
    """Every tensor gets noise, since the usual zeros and ones would hide one that a loader dropped."""
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), configs.EXPERTS).argsort()[:, : tensor.shape[1]])
        elif name.endswith("A_log"):  # The recurrent state must decay slowly enough to matter.
            tensor.uniform_(-2, 0)
        elif tensor.ndim > 1 and not name.endswith("bias"):
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor += 0.15 * torch.randn_like(tensor)
    if embedding is not output:  # With one table, a strong embedding would make the model repeat its last token.
        embedding.normal_(0, 4)
        output *= 3
    elif "gemma" in model.config.model_type:
        output *= 0.3
    output[START:] *= 0.01
