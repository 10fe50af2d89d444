"""Small tokenizers of each real kind, which cut one text in different places, and checkpoints that differ in theirs."""

import functools
import json
import string

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from specserve.runtime.text.bridge.pair import Bridge
from specserve.runtime.text.bridge.side import Side
from support.checkpoints import SPECIALS, TEMPLATE, byte_tokenizer, save_public, write_checkpoint, write_tokenizer

STORY = (
    "In 1999 the café sold 12345 crêpes.\n\nThen it closed: nobody knew why.\n\n"
    "def total(prices):\n    for price in prices:\n        yield price * 100\n\n"
    '- 東京は日本の首都です 🙂\n- "Extraordinarily," she said.\n\nThe end.'
)
OTHER_SPECIALS = ["<s>", "</s>", "<unk>", "<|eot|>"]
OTHER_TEMPLATE = "{% for m in messages %}<s>[{{ m.role }}] {{ m.content }}</s>{% endfor %}<s>[assistant]"
_WIDE_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_level(splitter, size, specials, use_regex):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.ByteLevel(False, use_regex=use_regex)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([STORY, "\n\n", "\n\n", "\n    x", "\n        x"], trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _sentencepiece():
    """Like Llama 2's: a space before every text, a start token, and bytes for the characters that it lacks."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    words = STORY.replace("\n", " ").replace("🙂", "").replace("東", "")
    trained.train_from_iterator([words], trainers.BpeTrainer(vocab_size=130, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*OTHER_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = {piece: token for token, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(OTHER_SPECIALS)
    return tokenizer


def _lossy(unknown):
    """Like T5's: it normalizes, drops newlines and has no bytes. Without an `unknown` token, it raises for those."""
    characters = sorted(set(STORY + string.ascii_letters + "[]") - set(" \n🙂"))
    pieces = [(piece, -1.0) for piece in (*OTHER_SPECIALS, "▁", "▁the", *characters)]
    tokenizer = Tokenizer(models.Unigram(pieces, unknown, False))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(OTHER_SPECIALS)
    return tokenizer


TOKENIZERS = {
    # As in Llama 3, newlines join the punctuation before them, and digits come in threes.
    "wide": lambda: _byte_level(pre_tokenizers.Split(Regex(_WIDE_WORDS), "isolated"), 500, SPECIALS, False),
    # As in SmolLM2, a newline joins the indent after it, and digits come singly.
    "narrow": lambda: _byte_level(pre_tokenizers.Digits(individual_digits=True), 340, OTHER_SPECIALS, True),
    "sentencepiece": _sentencepiece,
    "lossy": lambda: _lossy(2),
    "strict": lambda: _lossy(None),
}


@functools.cache
def tokenizer_named(name):
    return TOKENIZERS[name]()


def write_named_tokenizer(folder, name, template=None):
    if name == "wide":
        return write_tokenizer(folder, tokenizer_named(name), template or TEMPLATE)
    write_tokenizer(folder, tokenizer_named(name))
    settings = {"eos_token": "</s>", "chat_template": OTHER_TEMPLATE if template is None else template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def bridge_between(folder, target, draft, template=None):
    """`template` is the draft's."""
    ours, theirs = (
        Side(write_named_tokenizer(folder / role, name, own), tokenizer_named(name).get_vocab_size() + 3)
        for role, name, own in (("target", target, None), ("draft", draft, template))
    )
    return Bridge(ours, theirs, ours.ends)


def write_named_checkpoint(folder, name, **config):
    tokenizer = tokenizer_named(name)
    end = tokenizer.token_to_id("<|end|>" if name == "wide" else "</s>")
    write_checkpoint(folder, vocab_size=tokenizer.get_vocab_size() + 3, eos_token_id=end, **config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return write_named_tokenizer(folder, name)


def write_renumbered_checkpoint(folder, **config):
    """The usual tiny model, with its bytes in another order. No id that passed the bridge unchanged would be right."""
    data, order = json.loads(byte_tokenizer().to_str()), np.roll(np.arange(256), 100)
    data["model"]["vocab"] = {piece: int(order[token]) for piece, token in data["model"]["vocab"].items()}
    write_checkpoint(folder, tokenizer=Tokenizer.from_str(json.dumps(data)), **config)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][order] = tensors[name][:256].copy()
    save_public(tensors, folder / "model.safetensors")
    return folder
