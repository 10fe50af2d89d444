"""How a draft model's tokenizer compares with the target's, and what follows from that."""

import re
from collections.abc import Iterator
from functools import cached_property

from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.record import Backend

from ..errors import Finding
from ..recipe.chat import Chat
from .chat import ChatPlan
from .checkpoint import Checkpoint

# These name spare tokens, whose ids change from one release of a model to the next.
_PLACEHOLDER = re.compile("reserved|unused|control_|dummy|placeholder", re.IGNORECASE)
_EXAMPLES = 4


class Pair:
    def __init__(self, target: Checkpoint, draft: Checkpoint) -> None:
        self._target, self._draft = target, draft
        ours, theirs = target.tokenizer, draft.tokenizer
        ids = ours.tokens.keys() | theirs.tokens
        self._differing = sorted(i for i in ids if ours.tokens.get(i) != theirs.tokens.get(i))
        in_both = set(ours.tokens.values()) & set(theirs.tokens.values())

        def harmless(token: int) -> bool:
            """If only one of the models has an added token, the worst result is a rejected draft."""
            return all(
                token in side.added_ids and (text not in in_both or bool(_PLACEHOLDER.search(text)))
                for side in (ours, theirs)
                if (text := side.tokens.get(token)) is not None
            )

        self._mismatched = [token for token in self._differing if not harmless(token)]

    @property
    def is_bridged(self) -> bool:
        """Whether ids mean other text to the draft than to the target, so that only text can pass between them."""
        return bool(self._mismatched)

    @cached_property
    def draft_chat(self) -> ChatPlan:
        """The draft's own template. The recipe's `chat` is for the target alone."""
        return ChatPlan(self._draft, Chat())

    def check(self, backend: Backend) -> Iterator[Finding]:
        return self._check_bridged(backend) if self.is_bridged else self._check_shared()

    def _check_bridged(self, backend: Backend) -> Iterator[Finding]:
        draft = self._draft.name
        differ = f"{self._target.name} and {draft} have different token maps, at {len(self._mismatched)} ids"
        if not backend.plans_rounds:
            able = " or ".join(name for name, each in BACKENDS.items() if each.plans_rounds)
            yield Finding(
                "error",
                f"{differ}: {self._examples(self._mismatched)}. The {backend.name} backend needs one tokenizer.",
                f"Choose a draft from the target's own family, or use the backend {able}.",
            )
            return
        yield Finding(
            "note",
            f"The tokenizers differ: {differ}. The draft will continue the text in its own tokens, "
            "which cannot change an answer.",
            "`specserve tune` predicts the gain.",
        )
        if fault := self.draft_chat.fault:
            yield Finding("error", f"The chat template of {draft} does not compile: {fault}.", "Mend it.")
        elif self._target.tokenizer.chat_template and not self.draft_chat.sources:
            yield Finding(
                "note",
                f"{draft} has no chat template, so it will read the target's prompt as text.",
                "An instruction-tuned draft is usually accepted more often.",
            )

    def _check_shared(self) -> Iterator[Finding]:
        target, draft = self._target, self._draft
        ours, theirs = target.tokenizer, draft.tokenizer
        if differing := self._differing:
            examples = self._examples(differing)
            yield Finding("note", f"{len(differing)} added tokens differ, which is harmless: {examples}.")
        if target.vocab_size != draft.vocab_size:
            yield Finding(
                "note",
                f"The target's vocabulary has {target.vocab_size} rows and the draft's {draft.vocab_size}. "
                "Their token maps agree, so the difference is only padding and added tokens.",
            )
        if ours.chat_template and ours.chat_template != theirs.chat_template:
            yield Finding(
                "note",
                f"{draft.name} has {'another' if theirs.chat_template else 'no'} chat template. "
                "It will be given the target's.",
                "If `specserve tune` finds its acceptance low, "
                "try the instruction-tuned model of the target's own release.",
            )
        if unknown := sorted(set(target.end_ids) - set(draft.end_ids)):
            yield Finding(
                "note",
                f"The target names the end tokens {target.end_ids}, and the draft names {draft.end_ids}. "
                f"The target's decide, so the draft may only fail to guess {unknown}.",
            )

    def _examples(self, ids: list[int]) -> str:
        ours, theirs = self._target.tokenizer.tokens, self._draft.tokenizer.tokens
        return "; ".join(
            f"id {i} is {_named(ours.get(i))} in the target and {_named(theirs.get(i))} in the draft"
            for i in ids[:_EXAMPLES]
        )


def _named(text: str | None) -> str:
    return "absent" if text is None else repr(text)
