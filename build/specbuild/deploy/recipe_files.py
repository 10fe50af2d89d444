"""The recipe and its calibration texts, as the contents of ConfigMaps."""

import json
import re
from collections.abc import Collection
from pathlib import Path

import yaml

from specserve.bench.prompts import read_prompts
from specserve.cli.text_files import read_text

from ..errors import RecipeError
from ..recipe import Recipe

Files = dict[str, str]

_CALIBRATION_BYTES = 900_000
# `kubectl apply` copies an object, as JSON, into an annotation of at most 256 KiB. The rest is for its metadata.
_CONFIG_MAP_BYTES = 250_000


def recipe_files(recipe: Recipe, mounted: Collection[str]) -> Files:
    """The recipe as the pods will read it, with the files that it names outside the `mounted` folders."""
    data, files = recipe.model_dump(exclude_unset=True), Files()
    for role in (role for role in ("target", "draft") if data.get(role)):
        for key in ("model", "calibration"):
            path = Path(data[role].get(key) or "")
            if not path.is_absolute() or any(path.is_relative_to(folder) for folder in mounted):
                continue
            if key == "model" or path.stat().st_size + sum(map(len, files.values())) > _CALIBRATION_BYTES:
                limit = "" if key == "model" else f": the manifests carry at most {_CALIBRATION_BYTES} bytes of texts"
                raise RecipeError(
                    f"{role}.{key} is {path}, which pods will not have{limit}. Put it on a volume, "
                    "and pass --mount CLAIM=FOLDER."
                )
            data[role][key] = f"{role}-calibration{re.sub(r'[^a-z.]', '', path.suffix.lower())}"
            read_prompts(path)  # A file that the build would refuse is refused before there is a pod.
            files[data[role][key]] = read_text(path)
    return {"recipe.yaml": yaml.safe_dump(data, sort_keys=False), **files}


def in_config_maps(files: Files) -> list[Files]:
    """The files in one ConfigMap if they fit. Otherwise each part NAME.000, NAME.001 and so on has its own."""
    if _fits(files):
        return [files]
    return [{f"{name}.{n:03}": part} for name, text in files.items() for n, part in enumerate(_parts(text))]


def _parts(text: str) -> list[str]:
    half = len(text) // 2
    return [text] if _fits(text) else [*_parts(text[:half]), *_parts(text[half:])]


def _fits(content: Files | str) -> bool:
    """Go's JSON writes five more characters as escapes of six bytes than Python's does."""
    text = json.dumps(content, ensure_ascii=False)
    return len(text.encode()) + 5 * sum(map(text.count, "<>&\u2028\u2029")) <= _CONFIG_MAP_BYTES
