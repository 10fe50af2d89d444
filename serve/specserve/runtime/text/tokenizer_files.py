"""Reads a checkpoint's tokenizer files as transformers would, but without it."""

from pathlib import Path
from typing import Any

import tokenizers

from ..api.files import parse_json

TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Load tokenizer.json, and add the tokens that only the files beside it declare."""
    content = (folder / "tokenizer.json").read_bytes()
    try:
        backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises no narrower type
        raise ValueError(f"tokenizer.json is not a tokenizer: {error}") from error
    backend.no_truncation()  # Fine-tuned checkpoints often keep their training settings.
    backend.no_padding()
    config = _read_json(folder / "tokenizer_config.json")
    declared = config.get("added_tokens_decoder") or {
        token: {"content": text} for text, token in _read_json(folder / "added_tokens.json").items()
    }
    named = [*read_special_tokens(folder).values(), *_further_special_tokens(folder)]
    present = {each.content: each for each in backend.get_added_tokens_decoder().values()}
    for _, entry in sorted(declared.items(), key=lambda item: int(item[0])):  # A new token takes the next id.
        flags = {name: entry[name] for name in _FLAGS if name in entry} | {"special": entry.get("special", False)}
        flags["special"] |= entry["content"] in named
        if entry["content"] not in present or flags["special"] > present[entry["content"]].special:
            present[entry["content"]] = tokenizers.AddedToken(entry["content"], **flags)
            backend.add_tokens([present[entry["content"]]])
    backend.add_special_tokens([text for text in dict.fromkeys(named) if text and text not in present])
    return backend


def read_chat_templates(folder: Path) -> dict[str, str]:
    """The templates by name. `default` is the usual one, and `tool_use` is for requests with tools."""
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE_FILE}
    if files["default"].is_file():
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.is_file()}
    found = _read_json(folder / "tokenizer_config.json").get("chat_template")
    found = found or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    templates = found if isinstance(found, dict) else {"default": found}
    return {name: str(templates[name]) for name in files if templates.get(name) and templates.get("default")}


def read_chat_template(folder: Path) -> str | None:
    return read_chat_templates(folder).get("default")


def read_special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, by name."""
    spellings = [(key, _spelling(value)) for key, value in _settings(folder) if key.endswith("_token")]
    return {key: text for key, text in spellings if text is not None}


def _further_special_tokens(folder: Path) -> list[str]:
    lists = [value for key, value in _settings(folder) if key.endswith("_special_tokens") and isinstance(value, list)]
    return [text for values in lists for value in values if (text := _spelling(value))]


def _settings(folder: Path) -> list[tuple[str, Any]]:
    names = "special_tokens_map.json", "tokenizer_config.json"
    return [item for name in names for item in _read_json(folder / name).items()]


def _spelling(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(parse_json(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from error
