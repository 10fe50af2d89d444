"""Whether a draft model's tokenizer matches the target's, so that each token id means the same text."""

import re
from collections.abc import Iterator

from ..errors import Finding
from .checkpoint import Checkpoint

# Spare ids that are renumbered from one release of a model to the next.
_PLACEHOLDER = re.compile("reserved|unused|control_|dummy|placeholder", re.IGNORECASE)
_EXAMPLES = 4


def check_pair(target: Checkpoint, draft: Checkpoint) -> Iterator[Finding]:
    ours, theirs = target.tokenizer, draft.tokenizer
    differing = sorted(i for i in ours.tokens.keys() | theirs.tokens if ours.tokens.get(i) != theirs.tokens.get(i))
    in_both = set(ours.tokens.values()) & set(theirs.tokens.values())

    def harmless(token: int) -> bool:
        """If only one of the models has an added token, the worst result is a rejected draft."""
        return all(
            token in side.added_ids and (text not in in_both or bool(_PLACEHOLDER.search(text)))
            for side in (ours, theirs)
            if (text := side.tokens.get(token)) is not None
        )

    def examples(ids: list[int]) -> str:
        shown = (
            f"id {i} is {_named(ours.tokens.get(i))} in the target and {_named(theirs.tokens.get(i))} in the draft"
            for i in ids[:_EXAMPLES]
        )
        return "; ".join(shown)

    if mismatched := [token for token in differing if not harmless(token)]:
        yield Finding(
            "error",
            f"{target.name} and {draft.name} have different token maps, at {len(mismatched)} ids: "
            f"{examples(mismatched)}.",
            "Choose a draft from the target's own family, or leave `draft` out to draft from the prompt.",
        )
        return
    if differing:
        yield Finding("note", f"{len(differing)} added tokens differ, which is harmless: {examples(differing)}.")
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


def _named(text: str | None) -> str:
    return "absent" if text is None else repr(text)
