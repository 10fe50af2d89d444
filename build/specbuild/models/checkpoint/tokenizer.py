"""A checkpoint's tokenizer files, and the token map that they hold."""

import shutil
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specserve.machine.packages import install_command
from specserve.runtime.text.tokenizer_files import (
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    load_tokenizer,
    read_chat_template,
    read_special_tokens,
)

from ...errors import RecipeError
from ...store.cache import Cache, read_json
from .sources import Source

_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
)
_OLDER_FORMATS = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = ("tokenizer.json", *_OLDER_FORMATS, *_SETTINGS)


@dataclass(frozen=True)
class TokenizerFiles:
    files: dict[str, Path]  # always with tokenizer.json
    tokens: dict[int, str]
    added_ids: frozenset[int]
    eos_id: int | None
    chat_template: str | None
    backend: Any = field(default=None, compare=False, repr=False)  # the tokenizer itself


def fetch_tokenizer(source: Source, cache: Cache, trust_remote_code: bool) -> TokenizerFiles:
    if "tokenizer.json" in source.files:
        files = {name: source.fetch(name) for name in ("tokenizer.json", *_SETTINGS) if name in source.files}
        folder = files["tokenizer.json"].parent
    else:
        folder = _converted(source, cache, trust_remote_code)
        files = {name: folder / name for name in ("tokenizer.json", *_SETTINGS) if (folder / name).exists()}
    try:
        backend = load_tokenizer(folder)
        eos, template = read_special_tokens(folder).get("eos_token"), read_chat_template(folder)
    except Exception as error:  # tokenizers raises no narrower type
        raise RecipeError(f"Cannot read the tokenizer of {source.name}: {error}. Download it again.") from error
    return TokenizerFiles(
        files=files,
        tokens={token: text for text, token in backend.get_vocab().items()},
        added_ids=frozenset(backend.get_added_tokens_decoder()),
        eos_id=backend.token_to_id(eos) if eos else None,
        chat_template=template,
        backend=backend,
    )


def _converted(source: Source, cache: Cache, trust_remote_code: bool) -> Path:
    """Have transformers make a tokenizer.json for a checkpoint that is older than that format."""
    code = [name for name in sorted(source.files) if name.endswith(".py")] if trust_remote_code else []
    names = [name for name in ("config.json", *_OLDER_FORMATS, *_SETTINGS, *code) if name in source.files]
    if not code and not source.files & set(_OLDER_FORMATS):
        raise source.lacks("tokenizer.json", "Copy its tokenizer's files into a folder with it.")
    paths = [source.fetch(name) for name in names]

    def convert(out: Path) -> None:
        if (
            "tokenizer.model" in names and not code and not find_spec("sentencepiece")
        ):  # transformers would blame tiktoken
            raise RecipeError(f"The tokenizer.model of {source.name} needs sentencepiece. {install_command('build')}")
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(paths[0].parent, trust_remote_code=trust_remote_code)
            tokenizer.save_pretrained(out)
            if "chat_template.json" in names:  # It is a processor's file, which a tokenizer does not save.
                shutil.copyfile(paths[names.index("chat_template.json")], out / "chat_template.json")
            tokenizer.backend_tokenizer.save(str(out / "tokenizer.json"))
        except Exception as error:
            if not trust_remote_code and any("auto_map" in read_json(path) for path in paths if "config" in path.name):
                raise RecipeError(
                    f"The tokenizer of {source.name} is Python code that comes with the checkpoint. "
                    "Read it, and set trust_remote_code: true to let it run."
                ) from error
            raise RecipeError(
                f"{source.name} has no tokenizer.json, and transformers could not make one: {error}"
            ) from error

    inputs = {"kind": "tokenizer", "files": {path.name: cache.digest(path) for path in paths}}
    return cache.get_or_build(f"tokenizer of {source.name}", inputs, convert).path
