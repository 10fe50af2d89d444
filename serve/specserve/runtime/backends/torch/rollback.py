"""The transformers runner tries each way of running a model on a few tokens before it trusts that way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...engine.runner import Segment

_TOKENS = 12  # which fit in one page
_TOLERANCE = 0.15  # as a share of the logits' spread; 16-bit rounding gives far less, and a lost context far more


class RollbackTrial:
    def __init__(self, model: Any, vocab_size: int, max_seq_len: int, slots: int) -> None:
        """The model, as it is now, gives the logits that are expected from then on."""
        self._vocab_size, count = vocab_size, min(_TOKENS, max_seq_len)
        self._tokens = np.random.default_rng(0).integers(0, vocab_size, count).tolist()
        # The slots are out of order and have one between them, so that a row is not taken for a slot.
        self._cuts = {min(2, slots - 1): count * 2 // 3, 0: count // 3}
        with torch.no_grad():
            output = model(input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False)
        self._expected = self._on_host(output.logits[0])

    def __call__(self, forward: Callable[[Sequence[Segment]], Any]) -> bool:
        """Whether passes that overwrite a wrong draft give the logits of one pass with no cache."""
        tokens, cuts, expected = self._tokens, self._cuts.items(), self._expected
        with torch.no_grad():
            with_prompt = forward([Segment(0, 0, tokens, 2)])
            forward([Segment(slot, 0, tokens[:cut] + tokens[cut:][::-1], 1, pages=[slot]) for slot, cut in cuts])
            rolled_back = forward(
                [Segment(slot, cut, tokens[cut:], len(tokens) - cut, pages=[slot]) for slot, cut in cuts]
            )
        pairs = (with_prompt, expected[-2:]), (rolled_back, torch.cat([expected[cut:] for _, cut in cuts]))
        limit = _TOLERANCE * expected.std(dim=1).mean()
        return all((self._on_host(found) - wanted).std(dim=1).mean() <= limit for found, wanted in pairs)

    def _on_host(self, logits: Any) -> Any:
        return logits[:, : self._vocab_size].float().cpu()
