"""Writes fixtures/target, a tiny random Llama, and fixtures/prompts.json, on which its greedy choices are clear.

In the environment that reference.py describes, from tests/:

    python -m heads.make_target
"""

import itertools
import json

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from heads.reference import FIXTURES, load_target
from support.checkpoints import END, START, write_tokenizer

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": START,
    "eos_token_id": END,
    "torch_dtype": "float32",
}
PRINTABLE = 94  # The tokenizer's first ids are the characters from "!" to "~".
ANSWER_TOKENS = 40
LEAST_MARGIN = 0.1


def random_weight(name, shape):
    noise = torch.randn(shape)
    if len(shape) == 1:
        return 1 + 0.2 * noise
    if "embed_tokens" in name:
        return 0.25 * noise
    weight = noise * shape[1] ** -0.5
    if "lm_head" in name:
        # Answers are then mostly printable, so they survive being sent as text.
        weight[:PRINTABLE] *= 2.5
        return 2 * weight
    # Each layer writes more than the last. Otherwise the deep ones would barely turn the state,
    # and a tap that is one layer off would do as well as the right one.
    growth = 0.25 * 1.4 ** int(name.split(".")[2])
    return weight * {"o_proj": 0.7 * growth, "down_proj": 1.5 * growth}.get(name.split(".")[-2], 1)


def write_target(folder):
    write_tokenizer(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    write_json(folder / "config.json", CONFIG)
    write_json(folder / "generation_config.json", {"eos_token_id": END})
    shapes = {name: weight.shape for name, weight in LlamaForCausalLM(LlamaConfig(**CONFIG)).state_dict().items()}
    torch.manual_seed(0)
    weights = {name: random_weight(name, shape) for name, shape in sorted(shapes.items())}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def clear_prompts(folder):
    """Chat prompts whose greedy answers are printable, varied and free of near-ties."""
    target, tokenizer = load_target(folder), AutoTokenizer.from_pretrained(folder)
    prompts = [f"Tell story {number}." for number in range(1000, 3000)]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    output = target.generate(
        **inputs, max_new_tokens=ANSWER_TOKENS, output_logits=True, return_dict_in_generate=True, pad_token_id=END
    )
    for prompt, logits in zip(prompts, torch.stack(output.logits, dim=1), strict=True):
        best = logits.topk(2)
        answer, margins = best.indices[:, 0], best.values[:, 0] - best.values[:, 1]
        longest_run = answer.unique_consecutive(return_counts=True)[1].max()
        varied = len(answer.unique()) >= ANSWER_TOKENS // 2 and longest_run <= 2
        if varied and answer.max() < PRINTABLE and margins.min() > LEAST_MARGIN:
            yield prompt


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_target(FIXTURES / "target")
    write_json(FIXTURES / "prompts.json", list(itertools.islice(clear_prompts(FIXTURES / "target"), 3)))
