"""The config and the tensors' names with which vLLM computes a head as it was trained.

vLLM loads the published layouts too, but it misreads some of them without an error. It ignores the taps in
`eagle_config`, takes a missing norm_before_residual as true, and makes the full layers of speculators' DFlash causal.
"""

from specserve.runtime.api.heads import DRAFT_IDS, HeadShape, tensor_name

from ...models.config import Config
from ...models.heads import HeadPlan
from ...models.heads.rewriting import layer_config, window_config
from ...models.plan import ModelPlan


def head_config(head: HeadPlan, target: ModelPlan) -> Config:
    if head.family:
        published = {key: value for key, value in head.checkpoint.read_json("config.json").items() if key != "auto_map"}
        return published | {"architectures": [head.family.architecture]}
    shape = head.shape
    assert shape
    # Without a dtype, vLLM reads that of the tensors, and keeps a bfloat16 block head so beside a float16 target.
    return {
        **layer_config(head, target),
        **window_config(shape.windows),
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "draft_vocab_size": shape.draft_vocab_size,
        "target_hidden_size": shape.target_hidden_size,
        "eagle_aux_hidden_state_layer_ids": shape.taps,  # vLLM reads this key first, for every method.
        **(_eagle_keys(shape) if shape.method == "eagle3" else _block_keys(shape)),
    }


def _eagle_keys(shape: HeadShape) -> Config:
    return {
        "architectures": ["Eagle3Qwen3ForCausalLM" if shape.qk_norm else "Eagle3LlamaForCausalLM"],
        "num_aux_hidden_states": len(shape.taps),  # Without it, a Llama head takes three, however many are listed.
        "norm_before_residual": shape.norm_before_residual,
        "norm_before_fc": shape.norm_before_fc,
        "fc_norm": shape.fc_norm,
        "norm_output": shape.norm_output,
    }


def _block_keys(shape: HeadShape) -> Config:
    section: Config = {"mask_token_id": shape.mask_token_id, "attention_sink_bias": shape.attention_sinks}
    # This key applies to every layer. Without it, a block is causal in just the layers that have a window.
    if shape.causal_block or shape.sliding_window_non_causal:
        section["causal"] = shape.causal_block
    return {
        "architectures": ["Qwen3DSparkModel" if shape.method == "dspark" else "DFlashDraftModel"],
        "block_size": shape.block_size,
        "sample_from_anchor": shape.sample_from_anchor,
        "is_neox_style": not shape.interleaved_rope,
        "dflash_config": section,
        **({"markov_rank": shape.markov_rank} if shape.markov_rank else {}),
    }


def head_tensor_name(stored: str, shape: HeadShape) -> str | None:
    name = tensor_name(stored)
    if name == DRAFT_IDS and shape.draft_vocab_size == shape.vocab_size:
        return None  # It maps each id to itself, and vLLM has no place for it.
    # The confidence head serves only vLLM's adaptive verification, which we leave off.
    return None if name is None or name.startswith("confidence_head.") else name
