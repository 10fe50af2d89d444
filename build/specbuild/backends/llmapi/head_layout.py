"""Writes a head in the one layout that every release of the LLM API reads. No tensor's bytes change."""

from typing import Any

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD, HeadShape, tensor_name
from specserve.runtime.backends.llmapi import captured_layers

from ...models.heads import HeadPlan
from ...models.heads.rewriting import layer_config, window_config
from ...models.plan import ModelPlan


def head_config(head: HeadPlan, target: ModelPlan) -> dict[str, Any]:
    """The head's config.json. It is always written afresh, because upstream runs any code that the original names."""
    shape = head.shape
    assert shape
    # It shares the target's embeddings, and may share its KV cache.
    config = layer_config(head, target) | {"torch_dtype": target.checkpoint.dtype}
    if head.method == "dspark":
        config["dspark_config"] = {"markov_rank": shape.markov_rank, "markov_head_type": "vanilla"}
    return config | (_eagle_keys(shape) if head.method == "eagle3" else _dflash_keys(shape))


def _eagle_keys(shape: HeadShape) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "draft_vocab_size": shape.draft_vocab_size,
        "target_hidden_size": shape.target_hidden_size,
        "fc_norm": shape.fc_norm,
        "eagle_config": {"norm_before_fc": shape.norm_before_fc, "return_hidden_post_norm": shape.norm_output},
    }


def _dflash_keys(shape: HeadShape) -> dict[str, Any]:
    """There must be no draft_vocab_size, because upstream takes that key to mean an EAGLE-3 head."""
    # Upstream makes every windowed layer causal. A non-causal head passes `check` only if its window is never reached.
    windows = [None if shape.sliding_window_non_causal else window for window in shape.windows]
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "block_size": shape.block_size,
        "dflash_config": {"target_layer_ids": captured_layers(shape), "mask_token_id": shape.mask_token_id},
        **window_config(windows),
    }


def head_tensor_name(stored: str, shape: HeadShape) -> str | None:
    """Return None for a tensor that upstream would not read."""
    name = tensor_name(stored)
    if name is None or (name == EMBEDDINGS and shape.hidden_size == shape.target_hidden_size):
        return None
    if shape.method != "eagle3":  # Upstream always verifies a whole block, whatever a confidence head says.
        return None if name == LM_HEAD or name.startswith("confidence_head.") else name
    if not name.startswith("layers."):
        return name
    _, layer, rest = name.split(".", 2)
    if layer != "0":  # Upstream keeps input_layernorm for the embedding, which only the first layer takes.
        rest = rest.replace("input_layernorm", "hidden_norm")
    return f"midlayer.{layer}.{rest}" if shape.layers > 1 else f"midlayer.{rest}"
