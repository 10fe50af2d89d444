"""Where a checkpoint's files come from."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import huggingface_hub as hub

from specserve.cli.progress import say

from ...errors import RecipeError
from ...store.cache import Cache, read_json
from ...store.privacy import private_path
from .hub import HubUnreachable, Result, ask_hub
from .listings import files_in, is_private, keep_listing, missing_from_download, missing_from_folder
from .tensors import StoredSize, shapes_in, size_of_files


class Source(Protocol):
    name: str
    commit: str | None
    files: set[str]

    def fetch(self, file: str) -> Path: ...

    def digest(self, file: str) -> str:
        """Something that changes when the file's content does, found without downloading it."""

    def size(self, files: Sequence[str]) -> StoredSize:
        """Of the checkpoint's safetensors files, found without downloading them."""

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Of the tensors in those files, found without downloading them. It is empty if that cannot be done."""

    def lacks(self, what: str, advice: str) -> RecipeError:
        """The error for something that is not among `files`."""

    def private_path(self, copies: Path) -> Path | None:
        """What keeps some user from the weights, or from another file that was read, but not from that folder."""


class FolderSource:
    commit: str | None = None

    def __init__(self, folder: Path, cache: Cache) -> None:
        self.name = str(folder)
        self._missing = missing_from_folder(folder)
        self.files = files_in(folder) | self._missing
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

    def size(self, files: Sequence[str]) -> StoredSize:
        return size_of_files(map(self.fetch, files))

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        return shapes_in(map(self.fetch, files))

    def lacks(self, what: str, advice: str) -> RecipeError:
        return RecipeError(f"{self.name} has no {what}. {advice}")

    def private_path(self, copies: Path) -> Path | None:
        return private_path((self._folder / name for name in sorted(self._used)), copies)


class HubSource:
    """Every file comes from one commit. huggingface_hub finds the token, in HF_TOKEN or a saved login."""

    def __init__(self, repo_id: str, revision: str | None, cache: Cache) -> None:
        self.name = repo_id
        self.commit: str | None = None
        self._revision = revision
        self._cache = cache
        self._unreachable: HubUnreachable | None = None
        self._missing: dict[str, str] = {}
        self._used = {"config.json"}
        try:
            info = partial(hub.model_info, repo_id, revision=revision, timeout=30, files_metadata=True)
            self._info = ask_hub(repo_id, revision, info, patient=not self._has_weights())
            self.commit, self.files = self._info.sha, {file.rfilename for file in self._info.siblings or ()}
            self._private = bool(self._info.private)
            if "config.json" in self.files:  # Fetching by revision name lets the hub's cache resolve that name offline.
                self._ask("config.json", lambda: hub.hf_hub_download(repo_id, "config.json", revision=revision))
                keep_listing(self.fetch("config.json").parent, self.files, self._private)
        except HubUnreachable as error:
            config = self._downloaded("config.json")
            if config is None:
                raise
            snapshot, self._unreachable = config.parent, error
            self._missing = missing_from_download(snapshot, repo_id, cache)
            self.commit, self.files = snapshot.name, files_in(snapshot) | set(self._missing)
            self._private = is_private(snapshot)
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
            return size_of_files(map(self.fetch, files))
        sizes = [file.size or 0 for file in self._info.siblings or () if file.rfilename in files]
        counted = self._info.safetensors  # by the hub, from the files' headers
        return StoredSize(counted.total if counted else None, sum(sizes) if all(sizes) else None)

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        if all(map(self._downloaded, files)):
            return shapes_in(map(self.fetch, files))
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
        return RecipeError(f"{self.name} has no {what}. {advice}")

    def private_path(self, copies: Path) -> Path | None:
        """A download lies in the home folder, which is often closed. That counts only if the hub's model is private."""
        used = self._used | {name for name in self.files if name.endswith(".safetensors")}
        return private_path(filter(None, map(self._downloaded, sorted(used))), copies if self._private else None)

    def _has_weights(self) -> bool:
        """Whether a build could do without the hub, and so should not wait long for it."""
        index = self._downloaded("model.safetensors.index.json")
        shards = set(read_json(index).get("weight_map", {}).values()) if index else {"model.safetensors"}
        return all(map(self._downloaded, shards))

    def _downloaded(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.commit or self._revision)
        return Path(found) if isinstance(found, str) else None

    def _ask(self, file: str, call: Callable[[], Result]) -> Result:
        try:
            return ask_hub(self.name, self._revision, call)
        except HubUnreachable as error:
            raise HubUnreachable(f"{file} of {self.name}", error.cause, error.fix) from error
