"""Which files a downloaded checkpoint should have, so that half of one is not taken for all of it.

A snapshot is `snapshots/COMMIT` in a model's folder of the hub's cache. Missing weights are left to `CheckpointFiles`,
which knows which of a repository's layouts it reads.
"""

import re
from contextlib import suppress
from pathlib import Path

from specserve.runtime.text.tokenizer_files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE

from ...store.cache import Cache, read_json, write_json

_WEIGHTS = (".safetensors", ".bin", ".index.json")


def files_in(folder: Path) -> set[str]:
    names = [*(path.name for path in folder.iterdir()), TOOL_TEMPLATE_FILE]  # the only file that we read from below
    return {name for name in names if (folder / name).is_file()}


def keep_listing(snapshot: Path, files: set[str], private: bool) -> None:
    """huggingface_hub keeps none for files that are fetched one by one. Ours is in its cache, to be copied with it."""
    listing = {"version": 1, "private": private, "files": sorted(files)}
    if read_json(_own_listing(snapshot)) != listing:
        with suppress(OSError):  # That cache may be read-only.
            write_json(_own_listing(snapshot), listing)


def is_private(snapshot: Path) -> bool:
    """Whether the hub said so when it was last asked."""
    return bool(read_json(_own_listing(snapshot)).get("private"))


def missing_from_folder(folder: Path) -> set[str]:
    """For a folder that a recipe names, which may be a snapshot or come from `hf download --local-dir`."""
    listed = set(_listed(folder)) if folder.parent.name == "snapshots" else set()
    records = folder / ".cache/huggingface"
    if tree := max(records.glob("trees/*.json"), key=lambda path: path.stat().st_mtime, default=None):
        # A file with metadata was downloaded, so if it is gone, the user removed it.
        names = read_json(tree).get("files", ())
        listed |= {name for name in names if not (records / "download" / f"{name}.metadata").exists()}
    return _absent(folder, listed)


def missing_from_download(snapshot: Path, repo_id: str, cache: Cache) -> dict[str, str]:
    """Each file that the snapshot lacks, with more advice if the commit may not have that file either."""
    listed = _listed(snapshot)
    missing = dict.fromkeys(_absent(snapshot, listed), "")
    if not listed:
        never = snapshot.parents[1] / ".no_exist" / snapshot.name  # what the hub answered 404 for
        likely = {name for name in _absent(snapshot, _saved_by_transformers(snapshot)) if not (never / name).exists()}
        if likely and not _was_built(snapshot, repo_id, cache):
            advice = f"If the model has no such file, name {snapshot} as the model."
            missing = dict.fromkeys(likely, advice) | missing
    return missing


def _own_listing(snapshot: Path) -> Path:
    return snapshot.parents[1] / "specserve" / f"{snapshot.name}.json"


def _listed(snapshot: Path) -> set[str]:
    """The commit's files, from our listing or from the one that `hf download` keeps in recent releases."""
    paths = _own_listing(snapshot), snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    return {name for path in paths for name in read_json(path).get("files", ())}


def _absent(folder: Path, expected: set[str]) -> set[str]:
    links = {path.name for path in folder.iterdir() if path.is_symlink()}  # Their blobs may be gone.
    return {name for name in expected | links if not name.endswith(_WEIGHTS) and not (folder / name).exists()}


def _saved_by_transformers(snapshot: Path) -> set[str]:
    """The files that it writes beside those that are there. A draft head has no tokenizer, and needs none of them."""
    present = files_in(snapshot)
    if not present & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        return set()
    saved_by = str(read_json(snapshot / "config.json").get("transformers_version"))
    release = tuple(map(int, re.findall(r"\d+", saved_by)[:2]))
    expected = {"tokenizer_config.json"}
    if release >= (4, 26):
        expected.add("generation_config.json")
    has_template = "chat_template.json" in present or "chat_template" in read_json(snapshot / "tokenizer_config.json")
    if release >= (4, 52) and not has_template:
        expected.add(TEMPLATE_FILE)
    return expected


def _was_built(snapshot: Path, repo_id: str, cache: Cache) -> bool:
    """A build downloads every small file that it needs before the weights, whose digests name its cache entries."""
    weights = [path for path in snapshot.iterdir() if path.suffix in _WEIGHTS and path.is_file()]
    digests = [path.readlink().name if path.is_symlink() else cache.digest(path) for path in weights]
    records = map(read_json, cache.entries.glob("*/entry.json"))
    return any(digest in str(each["inputs"]) for each in records if each.get("label") == repo_id for digest in digests)
