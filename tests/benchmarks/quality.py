"""The KL divergence from float32 of the cpu backend's int8 and int4, and of GGUF files, over sampled answers.

Usage: quality.py MODEL CHAT_PROMPTS [GGUF...]

The unquantized model answers each prompt at temperature 1, and transformers gives the exact logits of those answers.
Ours are from the engine. A GGUF file's weights are put into transformers, which needs `pip install gguf`. That leaves
out the rounding of its activations, so its figures are a little better than its server's.
"""

import sys
from pathlib import Path

import torch
import transformers

from specbuild.backends.cpu.calibration import reference_answers, runner_for
from specbuild.backends.cpu.texts import Texts
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specbuild.store.kernels import cached_kernels
from specserve.bench.prompts import read_prompts
from specserve.runtime.engine.runner import Segment
from specserve.runtime.text.tokenizer import Tokenizer

ANSWER_TOKENS = 64

torch.set_grad_enabled(False)
name, chat, *ggufs = sys.argv[1:]
prompts = {"chat": read_prompts(Path(chat))}
for prompt in read_prompts(Path(__file__).with_name("quality_prompts.jsonl")):
    prompts.setdefault(prompt.category, []).append(prompt)


def build_of(quantization):
    return Build(parse_recipe({"backend": "cpu", "target": {"model": name, "quantization": quantization}}))


def engine(quantization):
    build = build_of(quantization)
    everything = [prompt for each in texts.values() for prompt in each.held_out]
    sizes = Texts(everything, [], [], ANSWER_TOKENS)
    return runner_for(build.builder.engine(build.plan.target).path, cached_kernels(build.cache).path, sizes)


def log_probabilities(logits_of):
    rows = {
        kind: [logits_of(each.prompt + each.tokens[:-1], len(each.tokens)) for each in some]
        for kind, some in answers.items()
    }
    return {kind: torch.cat(some).log_softmax(-1) for kind, some in rows.items()}


def on_engine(runner):
    return log_probabilities(lambda tokens, rows: torch.tensor(runner.forward([Segment(0, 0, tokens, rows)])[0]))


def in_transformers(model):
    return log_probabilities(lambda tokens, rows: model(torch.tensor([tokens]), logits_to_keep=rows).logits[0])


def with_weights_of(model, file):
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    parameters = {names.get_name(key, try_suffixes=[".weight"]): each for key, each in model.named_parameters()}
    for tensor in gguf.GGUFReader(file).tensors:
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if ".attn_q." in tensor.name or ".attn_k." in tensor.name:  # GGUF interleaves the two halves of each head.
            weight = weight.view(-1, model.config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        parameters[tensor.name].copy_(weight)
    return model


def show(label, found):
    divergences = ((exact[kind].exp() * (exact[kind] - found[kind])).sum(-1).mean() for kind in exact)
    same = (exact["chat"].argmax(-1) == found["chat"].argmax(-1)).float().mean()
    print(f"| {label} |", " | ".join(f"{each:.2g}" for each in divergences), f"| {same:.1%} |", flush=True)


format_ = build_of("none").plan.chat
tokenizer = Tokenizer(format_.folder)
texts = {
    kind: Texts([], [tokenizer.encode(each.messages, 4096) for each in some], format_.end_ids, ANSWER_TOKENS)
    for kind, some in prompts.items()
}
answers = {kind: reference_answers(engine("none"), each, name) for kind, each in texts.items()}
reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
exact = in_transformers(reference)
print("| Weights |", " | ".join(f"{kind}, {len(rows)} tokens" for kind, rows in exact.items()), "| Same first choice |")
for quantization in ("int8", "int4"):
    show(quantization, on_engine(engine(quantization)))
for file in ggufs:
    show(Path(file).name, in_transformers(with_weights_of(reference, file)))
