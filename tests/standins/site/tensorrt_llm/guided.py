"""Guided decoding with llguidance, which drives its matcher through drafts and rollbacks as upstream's does."""

import json
from pathlib import Path

import numpy as np


def load_tokenizer(folder, width):
    """As from AutoTokenizer. The matcher knows one end token, and it is the tokenizer's, not the request's."""
    import llguidance  # Every conversion imports this package, and needs neither of these.
    import tokenizers

    settings = json.loads(Path(folder, "tokenizer_config.json").read_text())
    assert settings.get("tokenizer_class") or Path(folder, "config.json").exists(), "AutoTokenizer finds no class"
    backend = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    return llguidance.LLTokenizer(backend.to_str(), n_vocab=width, eos_token=backend.token_to_id(settings["eos_token"]))


class Guide:
    def __init__(self, tokenizer, params):
        import llguidance

        assert set(params.given) == {"grammar"}, "the stand-in takes Lark only"
        self.matcher = llguidance.LLMatcher(
            tokenizer, llguidance.LLMatcher.grammar_from_lark(params.grammar), log_level=0
        )
        self.end, self.terminated = tokenizer.eos_token, False
        self._check()

    def masks(self, drafts):
        """One for each row up to the first draft that is illegal or that ends it. The other rows get none."""
        masks, taken = [self._mask()], 0
        for token in drafts:
            if not self.accept(token):
                break
            taken += 1
            if self.terminated:
                break
            masks.append(self._mask())
        if taken:
            self.matcher.rollback(taken - self.terminated)
            self.terminated = False
            self._check()
        return masks + [True] * (len(drafts) + 1 - len(masks))

    def accept(self, token):
        if self.matcher.is_stopped():
            self.terminated = token == self.end
            return self.terminated
        return self.matcher.try_consume_tokens([token]) > 0

    def _mask(self):
        bits = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        return bits.astype(bool)

    def _check(self):
        if self.matcher.is_error():
            raise ValueError(f"Guided decoding error: LLGuidance matcher error: {self.matcher.get_error()}")


def masked(scores, mask):
    return scores if mask is True else np.where(mask[: len(scores)], scores, -np.inf)
