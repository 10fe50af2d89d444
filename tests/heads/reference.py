"""Builds, runs and saves draft heads with the `speculators` package, for the scripts that make the fixtures.

Nothing here imports specserve, and no test imports this. It needs an environment of its own, outside the repository:

    python3.11 -m venv "$VENV"
    "$VENV/bin/pip" install torch==2.13.0
    "$VENV/bin/pip" install --no-deps speculators==0.9.0 hs-connectors
    "$VENV/bin/pip" install aiohttp click datasets httpx loguru openai protobuf psutil pydantic pydantic-settings \\
        rich safetensors transformers==5.19.0 typer

`--no-deps` keeps out torchvision, which fails to import beside a CPU build of torch.
"""

import copy
from pathlib import Path

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash import DFlashDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURES = Path(__file__).parent / "fixtures"
STEPS = 3
TRAINER_FLAGS = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
INHERITED = (
    "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim "
    "max_position_embeddings rms_norm_eps rope_parameters"
)


def load_target(name):
    return AutoModelForCausalLM.from_pretrained(str(name), dtype=torch.float32).eval()


@torch.no_grad()
def residual_stream(target, tokens):
    """[layers + 1, tokens, hidden]. Entry j enters layer j, and the last enters the final norm.

    The index is the layer id of speculators. Hooks are used because transformers norms its own last hidden state.
    """
    states = []
    modules = [*target.model.layers, target.model.norm]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0])) for module in modules]
    target.model(tokens[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(states)


def join_taps(stream, ids):
    return torch.cat([stream[i] for i in ids], dim=-1)


def windowed(size, *layers):
    """Layer settings as the trainer writes them. Each of `layers` says whether that layer has the window."""
    kinds = ["sliding_attention" if layer else "full_attention" for layer in layers]
    return {"num_hidden_layers": len(kinds), "layer_types": kinds, "sliding_window": size, "use_sliding_window": True}


def layer_config(target, model_type, **changes):
    settings = {key: copy.deepcopy(getattr(target.config, key)) for key in INHERITED.split()}
    settings |= {"num_hidden_layers": 1, "tie_word_embeddings": False, **copy.deepcopy(changes)}
    return AutoConfig.for_model(model_type, **settings)


def new_head(method, target, *, taps=None, kept=None, layer=None, **options):
    """An untrained head. `kept` lists the target ids of a trimmed vocabulary; `layer` changes the layers' config."""
    layer = {"model_type": "llama" if method == "eagle3" else "qwen3", **(layer or {})}
    vocabulary = {"draft_vocab_size": target.config.vocab_size}
    if kept is not None:
        ids = torch.tensor(sorted(kept))
        t2d = torch.isin(torch.arange(target.config.vocab_size), ids)
        vocabulary = {"draft_vocab_size": len(ids), "t2d": t2d, "d2t": ids - torch.arange(len(ids))}
    if method == "eagle3":
        options = {"norm_before_residual": False, "ttt_steps": STEPS, **options}
    return {"eagle3": Eagle3DraftModel, "dflash": DFlashDraftModel}[method].from_training_args(
        layer_config(target, **layer),
        verifier_name_or_path=target.name_or_path,
        target_layer_ids=taps,
        draft_attn_impl="sdpa",
        **vocabulary,
        **options,
    )


def save_head(head, folder, target_name, dtype=torch.float32):
    head = copy.deepcopy(head).to(dtype)
    head.config.speculators_config.verifier.name_or_path = target_name
    head.save_pretrained(folder)
    (folder / "config.py").unlink(missing_ok=True)


def load_head(folder, target):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = target.name_or_path
    config.transformer_layer_config._attn_implementation = "sdpa"
    return SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()


@torch.no_grad()
def eagle3_logits(head, tokens, taps):
    """[tokens - 1, steps, draft vocabulary]. Row i starts from taps[i] and is fed tokens[i + 1], then those after."""
    steps = []
    hook = head.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0]))
    ids = tokens[None, 1:]
    head(hidden_states=taps[None, :-1], input_ids=ids, document_ids=torch.zeros_like(ids), ttt_steps=STEPS)
    hook.remove()
    return torch.stack(steps, dim=1)


@torch.no_grad()
def dflash_logits(head, tokens, taps, anchors):
    """[anchors, drafts, draft vocabulary]. Draft j of the block anchored at i predicts tokens[i + 1 + j]."""
    # speculators takes no anchor in the last block of a text, so one block of padding follows. No block can see it.
    block = head.block_size
    ids = torch.nn.functional.pad(tokens, (0, block))[None]
    taps = torch.nn.functional.pad(taps, (0, 0, 0, block))[None]
    chosen = torch.zeros_like(ids, dtype=torch.bool)
    chosen[0, anchors] = True
    unused = torch.zeros(*ids.shape, head.hidden_size)
    logits = head._backbone_forward(taps, ids, chosen, unused, torch.zeros_like(ids), max_anchors=len(anchors))[1]
    return logits.view(len(anchors), block, -1)[:, 0 if head.config.sample_from_anchor else 1 :]
