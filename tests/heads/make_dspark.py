"""Overfits a DSpark head on the answers in fixtures/overfit, and saves it there in DeepSpec's layout.

The computation follows DeepSpec's Qwen3DSparkModel, and uses nothing of specserve or vLLM. From tests/:

    python -m heads.make_dspark
"""

import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from heads.overfitting import rounds, train

FIXTURES = Path(__file__).parent / "fixtures"
WIDTH, HEADS, HEAD_SIZE, VOCABULARY, RANK, BLOCK, MASK = 32, 2, 16, 264, 16, 4, 259
CONFIG = {
    "architectures": ["Qwen3DSparkModel"],
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": HEAD_SIZE,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
    "dtype": "float16",
    "num_target_layers": 8,
    "target_layer_ids": [1, 3, 5],
    "block_size": BLOCK,
    "mask_token_id": MASK,
    "num_anchors": 512,
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": False,
}


def new_weights():
    inner = CONFIG["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, WIDTH), "mlp.up_proj": (inner, WIDTH), "mlp.down_proj": (WIDTH, inner)}
    layer |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    weights = {
        f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 if shape[1:] else torch.ones(shape)
        for name, shape in shapes.items()
    }
    return weights | {f"markov_head.markov_w{part}.weight": 0.3 * torch.randn(VOCABULARY, RANK) for part in (1, 2)}


def turned(heads, positions):
    """RoPE, on [position, head, width]."""
    angles = positions[:, None, None] * 10000.0 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def block_logits(weights, taps, anchors, chains):
    """[anchor, draft, token], before the Markov part. Row j of a block predicts chains[:, j + 1]."""

    def linear(name, rows):
        return rows @ weights[f"{name}.weight"].T

    def norm(name, rows):
        return functional.rms_norm(rows, rows.shape[-1:], weights[f"{name}.weight"], CONFIG["rms_norm_eps"])

    context, tokens = norm("hidden_norm", linear("fc", taps)), torch.full((len(anchors), BLOCK), MASK)
    tokens[:, 0] = chains[:, 0]
    state, positions = weights["embed_tokens.weight"][tokens.flatten()], (anchors[:, None] + torch.arange(BLOCK))
    # A row sees the context before its anchor, and the whole of its own block.
    own, before = anchors.repeat_interleave(BLOCK), torch.arange(len(taps))
    visible = torch.cat([before < own[:, None], own == own[:, None]], 1)
    for layer in (f"layers.{index}" for index in range(CONFIG["num_hidden_layers"])):
        normed = norm(f"{layer}.input_layernorm", state)
        queries, keys, values = (
            linear(f"{layer}.self_attn.{name}_proj", rows).unflatten(1, (HEADS, HEAD_SIZE))
            for name, rows in zip("qkv", [normed, *[torch.cat([context, normed])] * 2], strict=True)
        )
        queries = turned(norm(f"{layer}.self_attn.q_norm", queries), positions.flatten())
        keys = turned(norm(f"{layer}.self_attn.k_norm", keys), torch.cat([before, positions.flatten()]))
        attended = functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (queries, keys, values)), visible
        )
        state = state + linear(f"{layer}.self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        normed = norm(f"{layer}.post_attention_layernorm", state)
        gated = functional.silu(linear(f"{layer}.mlp.gate_proj", normed)) * linear(f"{layer}.mlp.up_proj", normed)
        state = state + linear(f"{layer}.mlp.down_proj", gated)
    return linear("lm_head", norm("norm", state)).unflatten(0, (-1, BLOCK))


def markov_bias(weights, previous):
    return weights["markov_head.markov_w1.weight"][previous] @ weights["markov_head.markov_w2.weight"].T


@torch.no_grad()
def examples(target):
    for text in json.loads((FIXTURES / "overfit/answers.json").read_text()):
        tokens, anchors, chains = rounds(text, BLOCK)
        states = target(tokens[None], output_hidden_states=True).hidden_states
        yield torch.cat([states[layer + 1][0] for layer in CONFIG["target_layer_ids"]], 1), anchors, chains


def loss(weights, taps, anchors, chains):
    """With the bias of a random token, the head must draft the mask token. Else it would learn to do without a bias."""
    logits, previous = block_logits(weights, taps, anchors, chains), chains[:, :-1]
    others = previous.flatten()[torch.randperm(previous.numel())].view_as(previous)
    labels = {previous: chains[:, 1:], others: torch.where(others == previous, chains[:, 1:], MASK)}
    return sum(
        functional.cross_entropy((logits + markov_bias(weights, tokens)).transpose(1, 2), wanted)
        for tokens, wanted in labels.items()
    )


def agreement(weights, texts, bias):
    """The share of right drafts, where `bias` gives the Markov part's share of the logits for each round's tokens."""
    hits = [(block_logits(weights, *text) + bias(text[2])).argmax(-1) == text[2][:, 1:] for text in texts]
    return torch.cat(hits).float().mean().item()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(FIXTURES / "target").requires_grad_(False)
    own, texts = new_weights(), list(examples(target))
    weights = own | {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    trained = [weight.requires_grad_() for weight in own.values()]
    train(trained, [partial(loss, weights, *text) for text in texts], updates=2400, rate=0.01)
    (folder := FIXTURES / "overfit/dspark").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    saved = {name: weight.detach().half() for name, weight in weights.items()}
    save_file(saved, folder / "model.safetensors", metadata={"format": "pt"})
    biases = {
        "the token before": lambda chains: markov_bias(weights, chains[:, :-1]),
        "the anchor alone": lambda chains: markov_bias(weights, chains[:, :1]),
        "no token": lambda chains: 0,
    }
    for name, bias in biases.items():
        print(f"With a bias from {name}, {agreement(weights, texts, bias):.0%} of the drafts are right.")


if __name__ == "__main__":
    main()
