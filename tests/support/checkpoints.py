"""Tiny checkpoints with random weights, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIALS = ["<|start|>", "<|end|>", "<|eot|>"]
START, END, EOT = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def byte_tokenizer(added=(), swap=None):
    """One token for each byte, and three control tokens."""
    vocab = {character: i for i, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    if swap:
        vocab[swap[0]], vocab[swap[1]] = vocab[swap[1]], vocab[swap[0]]
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIALS, *added])
    return tokenizer


def sentencepiece_tokenizer(words):
    """Like Llama 2's: spaces are part of words, and other text falls back to bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [f"▁{word}" for word in ["", "a", *words]]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *((piece, -1.0) for piece in pieces)], 0, True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "bos_token": "<|start|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_checkpoint(folder, *, seed=0, noise=0.0, shards=1, weights=True, tokenizer=None, **config):
    """A Llama. With the same seed and some `noise`, it makes a draft that is often right."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 264,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "eos_token_id": END,
        "torch_dtype": "float32",
        **config,
    }
    write_tokenizer(folder, tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, EOT]}))
    if not weights:
        (folder / "model.safetensors").write_text("These weights must not be read.")
        return folder
    tensors = random_weights(config, seed, noise)
    if shards == 1:
        save_public(tensors, folder / "model.safetensors")
        return folder
    homes = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_public({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def save_public(tensors, path):
    save_file(tensors, path)
    path.chmod(0o644)  # safetensors writes a file that only its owner may read.


def random_weights(config, seed, noise):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)}
    shapes |= {f"model.layers.{i}.{k}": v for i in range(config["num_hidden_layers"]) for k, v in layer.items()}
    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        base, extra = (np.random.default_rng([seed, index, part]).standard_normal(shape) for part in (0, 1))
        scale = {"model.embed_tokens": 1, "lm_head": 3 / hidden**0.5}.get(name, shape[-1] ** -0.5)
        tensors[f"{name}.weight"] = ((base + noise * extra) * scale + (len(shape) == 1)).astype(np.float32)
    return tensors
