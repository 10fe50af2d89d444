"""Writes fixtures/gemma: a tiny random Gemma 4, its greedy answers, and an assistant that is overfitted on them.

Both models are transformers' own classes, and the assistant is fed as transformers' assisted generation feeds it.
From tests/:

    python -m heads.make_gemma
"""

import json
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM, Gemma4ForCausalLM, Gemma4TextConfig

from heads.overfitting import rounds, train
from support.checkpoints import END, START, write_tokenizer

FOLDER = Path(__file__).parent / "fixtures/gemma"
PROMPT_TOKENS, ANSWER_TOKENS, STEPS, WINDOW, LEAST_MARGIN = 12, 32, 3, 16, 0.05
# As in the 31B model, the full layers have fewer and wider KV heads, and use their keys as values.
SHARED = {
    "vocab_size": 264,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_global_key_value_heads": 1,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "sliding_window": WINDOW,
    "max_position_embeddings": 256,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
KINDS = ["sliding_attention", "full_attention"]


def text_config(width, inner, kinds):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": len(kinds)}
    return Gemma4TextConfig(**SHARED, **sizes, layer_types=kinds)


def new_target():
    target = Gemma4ForCausalLM(text_config(32, 32, KINDS * 2)).eval().requires_grad_(False)
    for name, weight in target.named_parameters():
        weight.normal_(0, weight.shape[1] ** -0.5) if weight.ndim > 1 else weight.normal_(1, 0.2)
        if "q_norm" in name:
            weight *= 0.3  # Gemma does not scale its attention scores.
        if "post_" in name:
            weight *= 3  # Its two tables are one, so with weak layers it would only repeat its last token.
        weight.copy_(weight.half())  # as it will be saved
    return target


def clear_texts(target):
    """Random prompts whose greedy answers are varied and free of near-ties."""
    prompts = torch.randint(94, (1000, PROMPT_TOKENS))
    output = target.generate(
        prompts, max_new_tokens=ANSWER_TOKENS, output_logits=True, return_dict_in_generate=True, pad_token_id=END
    )
    for prompt, logits in zip(prompts, torch.stack(output.logits, dim=1), strict=True):
        values, (answer, _) = logits.topk(2).values, logits.topk(2).indices.T
        is_clear = (values[:, 0] - values[:, 1]).min() > LEAST_MARGIN
        if is_clear and len(answer.unique()) > ANSWER_TOKENS // 2 and answer.max() < START:
            yield {"prompt": prompt.tolist(), "answer": answer.tolist()}


def example(target, text, shift):
    tokens, anchors, chains = rounds(text, STEPS)
    output = target(tokens[None], output_hidden_states=True, return_shared_kv_states=True)
    # Every step of a round has the same position, and reads the target's cache of the tokens before its anchor.
    behind = anchors[:, None] - torch.arange(len(tokens))
    masks = {"full_attention": behind > 0, "sliding_attention": (behind > 0) & (behind <= WINDOW)}
    inputs = {
        "attention_mask": {kind: mask[None, None] for kind, mask in masks.items()},
        "position_ids": anchors[None] + shift,
        "shared_kv_states": output.shared_kv_states,
    }
    return output.hidden_states[-1][:, anchors - 1], target.get_input_embeddings()(chains), chains, inputs


def loss(assistant, state, embeddings, chains, inputs):
    """The assistant's own forward pass takes one position at a time, so its parts are called here for all at once."""
    total = 0
    for step in range(STEPS):
        joined = assistant.pre_projection(torch.cat([embeddings[None, :, step], state], -1))
        hidden = assistant.model(inputs_embeds=joined, use_cache=False, **inputs).last_hidden_state
        total = total + functional.cross_entropy(assistant.lm_head(hidden[0]), chains[:, step + 1])
        state = assistant.post_projection(hidden)
    return total


def assisted_passes(target, assistant, text):
    """How many passes the target takes when transformers drafts with the assistant."""
    passes, prompt = [], torch.tensor([text["prompt"]])
    assistant.generation_config.update(num_assistant_tokens=STEPS, num_assistant_tokens_schedule="constant")
    with target.register_forward_hook(lambda *_: passes.append(1)):
        target.generate(prompt, assistant_model=assistant, max_new_tokens=ANSWER_TOKENS, pad_token_id=END)
    return len(passes)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    target = new_target()
    texts = list(clear_texts(target))[:2]
    config = Gemma4AssistantConfig(text_config=text_config(24, 64, KINDS), backbone_hidden_size=32)
    assistant = Gemma4AssistantForCausalLM(config)
    # transformers gives a round its anchor's position, and vLLM the one before. The assistant must learn both.
    losses = [partial(loss, assistant, *example(target, text, shift)) for shift in (0, -1) for text in texts]
    train(list(assistant.parameters()), losses, updates=800, rate=0.01)
    print("The target's passes for each answer:", [assisted_passes(target, assistant.eval(), text) for text in texts])
    target.half().save_pretrained(write_tokenizer(FOLDER / "target"))
    assistant.half().save_pretrained(FOLDER / "assistant")
    (FOLDER / "answers.json").write_text(json.dumps(texts) + "\n")


if __name__ == "__main__":
    main()
