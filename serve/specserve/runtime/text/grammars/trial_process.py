"""The child process of `compiler.py`. It compiles each line of its input, and prints an empty line if it survives."""

import json
import resource
import signal
import sys
import threading
from typing import Any

_STACK_BYTES = 2**20  # half of the smallest stack that a thread of the server can have


class ByteVocabulary:
    """A vocabulary that is quick to load, and has every id and control token that a grammar could name."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, size: int, controls: list[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in ["<end>", *controls]]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


def _serve(settings: dict[str, Any]) -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

    tokenizer = LLTokenizer(TokenizerWrapper(ByteVocabulary(settings["size"], settings["controls"])), slices=[])
    limits = LLParserLimits(**settings["limits"])
    print(flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, settings["seconds"])  # It counts CPU time, and its signal ends us.
        LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    sys.path[:] = settings["path"]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (settings["bytes"], settings["bytes"]))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(settings,)).start()


if __name__ == "__main__":
    main()
