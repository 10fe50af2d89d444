"""Where a checkpoint's files come from: a folder, or one commit on the hub.

A download may be incomplete, so each source also works out which files it should have. A snapshot is the folder
`snapshots/COMMIT` of a model in the hub's cache. Missing weights are left to `CheckpointFiles`, which knows which of
a repository's layouts it reads.
"""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub

from specserve.cli.progress import say
from specserve.runtime.api.files import parse_json
from specserve.runtime.text.tokenizer_files import TEMPLATE_FILE, TOOL_TEMPLATE_FILE

from ...errors import RecipeError
from ...store.cache import Cache, read_json, write_json
from ...store.privacy import private_path
from .hub import HubUnreachable, Result, ask_hub
from .tensors import StoredSize, shapes_in, size_of_files

_WEIGHTS = (".safetensors", ".bin", ".index.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIGS = ("config.json", ADAPTER_CONFIG)


def is_same_name(one: str, other: str) -> bool:
    """For hub ids and folders. The account is ignored, since either model may be a copy."""
    return PurePosixPath(one).name.casefold() == PurePosixPath(other).name.casefold()


class Source(ABC):
    name: str
    files: set[str]
    commit: str | None = None
    cached_copies = 0  # how many copies of the weights fetching them leaves in caches, where nobody edits them

    @abstractmethod
    def fetch(self, file: str) -> Path: ...

    @abstractmethod
    def digest(self, file: str) -> str:
        """A value that changes when the file's content does, found without downloading the file."""

    @abstractmethod
    def private_path(self, copies: Path) -> Path | None:
        """The path that makes the weights, or another file that was read, more private than the folder `copies`."""

    def size(self, files: Sequence[str]) -> StoredSize:
        """The size of these safetensors files, found without downloading them."""
        return size_of_files(map(self.fetch, files))

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors in these files, or nothing if they cannot be found without a download."""
        return shapes_in(map(self.fetch, files))

    def read_json(self, file: str) -> dict[str, Any]:
        """A JSON file of the checkpoint, or nothing if it has none."""
        if file not in self.files:
            return {}
        try:
            return dict(parse_json(self.fetch(file).read_bytes()))
        except (ValueError, TypeError) as error:
            raise RecipeError(f"{file} of {self.name} is not a JSON object: {error}. Mend or replace it.") from error

    def lacks(self, what: str, advice: str) -> RecipeError:
        """The error for something that is not among `files`."""
        return RecipeError(f"{self.name} has no {what}. {advice}")


class FolderSource(Source):
    def __init__(self, folder: Path, cache: Cache) -> None:
        self.name = str(folder)
        self._missing = _missing_from_folder(folder)
        self.files = _files_in(folder) | self._missing
        self._used = {name for name in self.files if name.endswith(".safetensors")}
        self._folder = folder
        self._cache = cache
        cache.sources.append(self.private_path)

    def fetch(self, file: str) -> Path:
        if file in self._missing:
            raise RecipeError(f"{file} of {self.name} was not downloaded. Run its `hf download` again.")
        self._used.add(file)
        return self._folder / file

    def digest(self, file: str) -> str:
        return self._cache.digest(self.fetch(file))

    def private_path(self, copies: Path) -> Path | None:
        return private_path((self._folder / name for name in sorted(self._used)), copies)


class HubSource(Source):
    """Every file comes from one commit. huggingface_hub finds the token, in HF_TOKEN or a saved login."""

    cached_copies = 1

    def __init__(self, repo_id: str, revision: str | None, cache: Cache) -> None:
        self.name = repo_id
        self._revision = revision
        self._cache = cache
        self._unreachable: HubUnreachable | None = None
        self._missing: dict[str, str] = {}
        self._used = set(_CONFIGS)
        try:
            info = partial(hub.model_info, repo_id, revision=revision, timeout=30, files_metadata=True)
            self._info = ask_hub(repo_id, revision, info, patient=not self._has_weights())
            self.commit, self.files = self._info.sha, {file.rfilename for file in self._info.siblings or ()}
            self._private = bool(self._info.private)
            if first := next((name for name in _CONFIGS if name in self.files), None):
                # Fetching by revision name lets the hub's cache resolve that name offline.
                self._ask(first, partial(hub.hf_hub_download, repo_id, first, revision=revision))
                _keep_listing(self.fetch(first).parent, self.files, self._private)
        except HubUnreachable as error:
            config = next(filter(None, map(self._downloaded, _CONFIGS)), None)
            if config is None:
                raise
            snapshot, self._unreachable = config.parent, error
            self._missing = _missing_from_download(snapshot, repo_id, cache)
            self.commit, self.files = snapshot.name, _files_in(snapshot) | set(self._missing)
            self._private = _is_private(snapshot)
            say(f"The hub cannot be reached ({error.cause}); using the files of {repo_id} that were downloaded before.")
        cache.sources.append(self.private_path)

    def fetch(self, file: str) -> Path:
        if file in self._missing:
            raise RecipeError(f"{self.lacks(file, '')} {self._missing[file]}".strip())
        self._used.add(file)
        return self._downloaded(file) or Path(
            self._ask(file, lambda: hub.hf_hub_download(self.name, file, revision=self.commit))
        )

    def digest(self, file: str) -> str:
        self._used.add(file)
        # A large file's ETag is its SHA-256, and names its blob in the hub's cache.
        if path := self._downloaded(file):
            return path.readlink().name if path.is_symlink() else self._cache.digest(path)
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        return self._ask(file, lambda: hub.get_hf_file_metadata(url)).etag or f"{self.commit}/{file}"

    def size(self, files: Sequence[str]) -> StoredSize:
        if self._unreachable:
            return super().size(files)
        sizes = [file.size or 0 for file in self._info.siblings or () if file.rfilename in files]
        counted = self._info.safetensors  # The hub counts these from the files' headers.
        return StoredSize(counted.total if counted else None, sum(sizes) if all(sizes) else None)

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        if all(map(self._downloaded, files)):
            return super().shapes(files)
        try:
            headers = [hub.parse_safetensors_file_metadata(self.name, file, revision=self.commit) for file in files]
        except Exception:  # A mirror may serve no byte ranges. The tensors are then checked once they are fetched.
            return {}
        return {name: tuple(info.shape) for header in headers for name, info in header.tensors.items()}

    def lacks(self, what: str, advice: str) -> RecipeError:
        if error := self._unreachable:
            command = shlex.join(
                ["hf", "download", self.name, *(["--revision", self._revision] if self._revision else [])]
            )
            return RecipeError(
                f"The hub cannot be reached ({error.cause}), and {what} of {self.name} was not downloaded before. "
                f"{error.fix}, or run `{command}` while online; `specserve check` fetches no weights."
            )
        return super().lacks(what, advice)

    def private_path(self, copies: Path) -> Path | None:
        """Downloads are in the home folder, which is often private. That counts only if the hub's model is private."""
        used = self._used | {name for name in self.files if name.endswith(".safetensors")}
        return private_path(filter(None, map(self._downloaded, sorted(used))), copies if self._private else None)

    def _has_weights(self) -> bool:
        """Whether a build could do without the hub, and so should not wait long for it."""
        index = self._downloaded("model.safetensors.index.json")
        shards = set(read_json(index).get("weight_map", {}).values()) if index else {"model.safetensors"}
        return all(map(self._downloaded, shards)) or bool(self._downloaded(ADAPTER_WEIGHTS))

    def _downloaded(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.commit or self._revision)
        return Path(found) if isinstance(found, str) else None

    def _ask(self, file: str, call: Callable[[], Result]) -> Result:
        try:
            return ask_hub(self.name, self._revision, call)
        except HubUnreachable as error:
            raise HubUnreachable(f"{file} of {self.name}", error.cause, error.fix) from error


def _files_in(folder: Path) -> set[str]:
    names = [*(path.name for path in folder.iterdir()), TOOL_TEMPLATE_FILE]  # No other is read from a subfolder.
    return {name for name in names if (folder / name).is_file()}


def _keep_listing(snapshot: Path, files: set[str], private: bool) -> None:
    """Record the commit's files, which huggingface_hub does not. The record is in its cache, and is copied with it."""
    listing = {"version": 1, "private": private, "files": sorted(files)}
    if read_json(_own_listing(snapshot)) != listing:
        with suppress(OSError):  # That cache may be read-only.
            write_json(_own_listing(snapshot), listing)


def _is_private(snapshot: Path) -> bool:
    """Whether the hub said that the model is private when it was last asked."""
    return bool(read_json(_own_listing(snapshot)).get("private"))


def _missing_from_folder(folder: Path) -> set[str]:
    """The files that a recipe's folder lacks, if it is a snapshot or comes from `hf download --local-dir`."""
    listed = set(_listed(folder)) if folder.parent.name == "snapshots" else set()
    records = folder / ".cache/huggingface"
    if tree := max(records.glob("trees/*.json"), key=lambda path: path.stat().st_mtime, default=None):
        # A file with metadata was downloaded, so if it is gone, the user removed it.
        names = read_json(tree).get("files", ())
        listed |= {name for name in names if not (records / "download" / f"{name}.metadata").exists()}
    return _absent(folder, listed)


def _missing_from_download(snapshot: Path, repo_id: str, cache: Cache) -> dict[str, str]:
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
    """The files that transformers would have saved with this model. A head has no tokenizer, and needs none."""
    present = _files_in(snapshot)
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
    """Whether the cache has a build of these weights. If so, that build fetched every small file that it needs."""
    weights = [path for path in snapshot.iterdir() if path.suffix in _WEIGHTS and path.is_file()]
    digests = [path.readlink().name if path.is_symlink() else cache.digest(path) for path in weights]
    records = map(read_json, cache.entries.glob("*/entry.json"))
    return any(digest in str(each["inputs"]) for each in records if each.get("label") == repo_id for digest in digests)
