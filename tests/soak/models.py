"""The tiny pair that every part serves. Its weights are random, so any mix-up between requests changes an answer."""

import psutil
from tokenizers import AddedToken

from support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer
from support.commands import build_repository
from support.talkers import CUES, MARKERS, TEMPLATE

VOCABULARY = 1024


def build_pair(folder, backend, context):
    tokenizer = byte_tokenizer(CUES)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    pair = [
        write_tokenizer(write_checkpoint(folder / name, noise=noise, vocab_size=VOCABULARY), tokenizer, TEMPLATE)
        for name, noise in (("target", 0), ("draft", 0.15))
    ]
    return build_repository(folder, *pair, backend=backend, limits={"max_seq_len": context})


def processes(server):
    """`serve`, which holds the gateway, and all that it has started."""
    return [psutil.Process(server.process.pid), *server.descendants()]


def function(number, **parameters):
    schema = {"type": "object", "properties": parameters, "required": [*parameters], "additionalProperties": False}
    return {"type": "function", "function": {"name": f"function_{number}", "parameters": schema}}


def user(text, **more):
    return {"role": "user", "content": text, **more}
