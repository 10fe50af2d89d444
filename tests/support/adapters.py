"""LoRA adapters that PEFT itself makes and saves, with random values in place of training."""

import json
import warnings

import torch
import transformers

TOKENS = torch.tensor([[5, 260, 17, 99, 3, 3, 201, 64, 263, 130, 7, 45]])
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load_model(folder, kind=None):
    kind = getattr(transformers, kind or "AutoModelForCausalLM")
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"]
    return model.eval()


def write_adapter(folder, base, *, seed=0, vocab_size=None, kind=None, base_name=None, **config):
    """Return PEFT's model, with the adapter not merged, as it computes in training."""
    import peft

    torch.manual_seed(seed)
    model = load_model(base, kind)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": PROJECTIONS} | config))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.08 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    (folder / "adapter_model.safetensors").chmod(0o644)
    if base_name is not None:
        edit_config(folder, base_model_name_or_path=base_name)
    return model.eval()


def edit_config(folder, file="adapter_config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(input_ids=tokens).logits


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(model, torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]
