"""Finds the stored tensor behind a name in an adapter.

An adapter has the names of the modules that it was trained on. Those differ from the checkpoint's by the class that
loaded it, and by the release of transformers.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD

_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone|gpt_neox)\.)+|(?<=\.)vision_model\.")
_EMBEDDINGS = re.compile(r"(decoder\.)?(embed_tokens|embeddings|tok_embeddings|word_embeddings|embed_in|wte)\.weight")


def plain_name(name: str) -> str:
    """The name that a tensor has under every class and release."""
    name = _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return EMBEDDINGS if _EMBEDDINGS.fullmatch(name) else re.sub(r"^embed_out\.", "lm_head.", name)


class StoredNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._names[plain_name(name)].append(name)

    def find(self, name: str) -> str | None:
        found = self._names.get(plain_name(name), [])
        return name if name in found else found[0] if len(found) == 1 else None

    @property
    def head(self) -> str:
        """The head's name, or the name that it would have if it were not tied to the embeddings."""
        is_nested = (self.find(EMBEDDINGS) or "").startswith("language_model.")
        return self.find(LM_HEAD) or (f"language_model.{LM_HEAD}" if is_nested else LM_HEAD)
