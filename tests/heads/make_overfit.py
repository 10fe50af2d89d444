"""Overfits heads on a target's greedy answers, with the classes and the loss of `speculators`.

In the environment that reference.py describes, from tests/, this writes fixtures/overfit:

    python -m heads.make_overfit heads/fixtures/target heads/fixtures/prompts.json heads/fixtures/overfit \\
        --name tiny-target --tokens 40 --vocabulary 64 --mask-token 259 --updates 1200 --rate 0.01

The target may be a hub id. The prompts are a JSON list of user messages, which go through its chat template.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from speculators.losses import resolve_loss_config
from speculators.models.eagle3.data import shift_batch
from transformers import AutoTokenizer

from heads import reference
from heads.reference import STEPS, TRAINER_FLAGS, join_taps, windowed


@dataclass
class Text:
    prompt: list[int]
    answer: list[int]
    stream: torch.Tensor

    @property
    def tokens(self):
        return torch.tensor(self.prompt + self.answer)


def greedy_text(target, tokenizer, message, length):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = target.generate(**inputs, max_new_tokens=length, do_sample=False, pad_token_id=tokenizer.eos_token_id)[0]
    prompt = inputs["input_ids"][0].tolist()
    answer = tokens[len(prompt) :].tolist()
    if len(answer) < length or tokenizer.eos_token_id in answer:
        raise SystemExit(f"The answer to {message!r} ends within {length} tokens. Choose another prompt.")
    return Text(prompt, answer, reference.residual_stream(target, tokens))


def trimmed_vocabulary(needed, size, target):
    """The `needed` ids, and random ones up to `size`, so that the offsets in d2t vary."""
    if len(needed) > size:
        raise SystemExit(f"The answers use {len(needed)} different tokens. Raise --vocabulary.")
    others = [token for token in torch.randperm(target.config.vocab_size).tolist() if token not in needed]
    return [*needed, *others[: size - len(needed)]]


def training_batch(head, text, offset):
    """One text, as the trainer's data loader would hand it over.

    With an `offset` it is a decoy: the taps are that many layers off, and every label is one fixed token. Without
    decoys a head learns so few texts from their tokens, and is nearly as good on the wrong layers as on the right ones.
    """
    positions = torch.arange(len(text.tokens))
    batch = {
        "input_ids": text.tokens,
        "hidden_states": join_taps(text.stream, [i + offset for i in head.target_layer_ids]),
        "verifier_last_hidden_states": text.stream[-1, :1].expand(len(positions), -1) if offset else text.stream[-1],
        "loss_mask": positions >= len(text.prompt),
        "position_ids": positions,
        "lengths": torch.tensor([len(positions)]),
    }
    if head.config.speculators_model_type == "eagle3":
        # The loss at a position is for the target's choice after it, which at the last one is beyond the answer.
        batch["loss_mask"][-1] = False
        batch, options = shift_batch(batch), {"ttt_steps": STEPS}
    else:
        # The trainer pads its batches too. Without that, no anchor would fall in the answer's last block.
        batch = {
            key: torch.cat([rows, rows.new_zeros(head.block_size, *rows.shape[1:])]) for key, rows in batch.items()
        }
        options = {"max_anchors": len(text.answer)}
    del batch["lengths"]
    batch["document_ids"] = torch.zeros_like(batch["input_ids"])
    return {key: rows[None] for key, rows in batch.items()} | options


def train(head, texts, updates, rate):
    batches = [training_batch(head, text, offset) for text in texts for offset in (0, -1, 0, 1)]
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 10, 1, 2 * (1 - i / updates)))
    loss_config = resolve_loss_config("ce", "eager")
    head.train()
    for update in range(updates):
        head(**batches[update % len(batches)], loss_config=loss_config)[1].backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def agreement(head, texts, offset=0):
    """The share of right drafts at each step, over every round that could start in an answer.

    `offset` is added to the tapped layers' ids. EAGLE-3's later steps are fed the right tokens.
    """
    hits = []
    for text in texts:
        tokens, taps = text.tokens, join_taps(text.stream, [i + offset for i in head.target_layer_ids])
        anchors = torch.arange(len(text.prompt), len(tokens) - STEPS)
        if head.config.speculators_model_type == "eagle3":
            drafts = reference.eagle3_logits(head, tokens, taps)[anchors - 1].argmax(-1)
        else:
            drafts = reference.dflash_logits(head, tokens, taps, anchors)[:, :STEPS].argmax(-1)
        if head.d2t is not None:
            drafts = drafts + head.d2t[drafts]
        hits.append(drafts == tokens[anchors[:, None] + 1 + torch.arange(STEPS)])
    return torch.cat(hits).float().mean(0)


def write_overfit(case, settings, target, texts, arguments):
    torch.manual_seed(0)
    folder = arguments.output / case
    head = reference.new_head(case.split("-")[0], target, **settings)
    train(head, texts, arguments.updates, arguments.rate)
    # EAGLE-3 saves a copy of the target's embedding, which float16 rounds far less than bfloat16 does.
    reference.save_head(head, folder, arguments.name or arguments.target, torch.float16)
    head = reference.load_head(folder, target)
    for offset in (0, -1, 1):
        print(f"{case}, taps {offset:+}:", *(f"{share:.1%}" for share in agreement(head, texts, offset)), flush=True)


def write_untrained(target, arguments):
    torch.manual_seed(0)
    kept = trimmed_vocabulary(set(), min(32000, target.config.vocab_size // 3 * 2), target)
    heads = {
        "random-eagle3": reference.new_head("eagle3", target, kept=kept),
        "random-dflash": reference.new_head(
            "dflash", target, layer={"num_hidden_layers": 2}, block_size=8, mask_token_id=arguments.mask_token
        ),
    }
    for case, head in heads.items():
        reference.save_head(head, arguments.output / case, arguments.name or arguments.target, torch.float16)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a folder or a hub id")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--name", help="what the heads call their target, if not the above")
    parser.add_argument("--tokens", type=int, default=80, help="the length of each answer")
    parser.add_argument("--vocabulary", type=int, default=512, help="the size of a trimmed vocabulary")
    parser.add_argument("--mask-token", type=int, required=True, help="an id that the texts do not use")
    parser.add_argument("--trim-dflash", action="store_true", help="trains faster, but z-lab's layout cannot say it")
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--rate", type=float, default=0.001)
    parser.add_argument("--untrained", action="store_true", help="also write random-eagle3 and random-dflash")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    target, tokenizer = reference.load_target(arguments.target), AutoTokenizer.from_pretrained(arguments.target)
    messages = json.loads(arguments.prompts.read_text())
    texts = [greedy_text(target, tokenizer, message, arguments.tokens) for message in messages]
    arguments.output.mkdir(parents=True, exist_ok=True)
    answers = [{"prompt": text.prompt, "answer": text.answer} for text in texts]
    (arguments.output / "answers.json").write_text(json.dumps(answers) + "\n")
    kept = trimmed_vocabulary({token for text in texts for token in text.answer}, arguments.vocabulary, target)
    cases = {
        "eagle3": {"kept": kept, "layer": windowed(2048, True), **TRAINER_FLAGS},
        "eagle3-plain": {"kept": kept},
        "dflash": {
            "kept": kept if arguments.trim_dflash else None,
            "layer": {"num_hidden_layers": 2},
            "block_size": 4,
            "mask_token_id": arguments.mask_token,
        },
    }
    for case, settings in cases.items():
        write_overfit(case, settings, target, texts, arguments)
    if arguments.untrained:
        write_untrained(target, arguments)


if __name__ == "__main__":
    main()
