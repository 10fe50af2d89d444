"""The backend for a user who names models but no backend. Choosing it asks nothing of the hub."""

import os
import re
from pathlib import Path

from specserve.runtime.backends import BACKENDS

_SIGNS = {"dflash": "dflash", "eagle3": r"eagle-?3|draft_vocab_size"}


def likely_method(draft: str | None) -> str:
    """From a folder's config, or else from the hub id, where published heads name their method."""
    config = Path(os.path.expanduser(draft or ""), "config.json")
    text = config.read_text(errors="replace") if draft and os.path.isfile(config) else Path(draft or "").name
    return next((method for method, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE)), "model")


def backends_for(method: str) -> list[str]:
    return [name for name, backend in BACKENDS.items() if method in backend.draft_methods]


def backend_for(method: str, usual: str) -> str:
    """If the usual one does not run the method, an in-process one is preferred, since that runs on any machine."""
    able = backends_for(method)
    return usual if usual in able else max(able, key=lambda name: BACKENDS[name].in_process)
