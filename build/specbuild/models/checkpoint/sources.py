"""Where a checkpoint's files come from."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import huggingface_hub as hub

from specserve.progress import say
from specserve.runtime.text.tokenizer_files import TOOL_TEMPLATE_FILE

from ...errors import RecipeError
from ...store.cache import Cache, read_json
from .hub import HubUnreachable, Result, ask_hub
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


def _files_in(folder: Path) -> set[str]:
    names = [*(path.name for path in folder.iterdir()), TOOL_TEMPLATE_FILE]  # the only file that we read from below
    return {name for name in names if (folder / name).is_file()}


class FolderSource:
    commit: str | None = None

    def __init__(self, folder: Path, cache: Cache) -> None:
        self.name = str(folder)
        self.files = _files_in(folder)
        self._folder = folder
        self._cache = cache

    def fetch(self, file: str) -> Path:
        return self._folder / file

    def digest(self, file: str) -> str:
        return self._cache.digest(self._folder / file)

    def size(self, files: Sequence[str]) -> StoredSize:
        return size_of_files(map(self.fetch, files))

    def shapes(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        return shapes_in(map(self.fetch, files))

    def lacks(self, what: str, advice: str) -> RecipeError:
        return RecipeError(f"{self.name} has no {what}. {advice}")


class HubSource:
    """Every file comes from one commit. huggingface_hub finds the token, in HF_TOKEN or a saved login."""

    def __init__(self, repo_id: str, revision: str | None, cache: Cache) -> None:
        self.name = repo_id
        self.commit: str | None = None
        self._revision = revision
        self._cache = cache
        self._unreachable: HubUnreachable | None = None
        try:
            info = partial(hub.model_info, repo_id, revision=revision, timeout=30, files_metadata=True)
            self._info = ask_hub(repo_id, revision, info, patient=not self._has_weights())
            self.commit, self.files = self._info.sha, {file.rfilename for file in self._info.siblings or ()}
            if "config.json" in self.files:  # Fetching by revision name lets the hub's cache resolve that name offline.
                self._ask(lambda: hub.hf_hub_download(repo_id, "config.json", revision=revision))
        except HubUnreachable as error:
            config = self._downloaded("config.json")
            if config is None:
                raise
            self._unreachable = error
            self.commit, self.files = config.parent.name, _files_in(config.parent)
            say(f"The hub cannot be reached ({error.cause}); using the files of {repo_id} that were downloaded before.")

    def fetch(self, file: str) -> Path:
        return self._downloaded(file) or Path(
            self._ask(lambda: hub.hf_hub_download(self.name, file, revision=self.commit))
        )

    def digest(self, file: str) -> str:
        # A large file's ETag is its SHA-256, and names its blob in the hub's cache.
        if path := self._downloaded(file):
            return path.readlink().name if path.is_symlink() else self._cache.digest(path)
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        return self._ask(lambda: hub.get_hf_file_metadata(url)).etag or f"{self.commit}/{file}"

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
            return RecipeError(
                f"The hub cannot be reached ({error.cause}), and {what} of {self.name} was not downloaded before. "
                f"{error.fix}, or run `hf download {self.name}` while online; `specserve check` fetches no weights."
            )
        return RecipeError(f"{self.name} has no {what}. {advice}")

    def _has_weights(self) -> bool:
        """Whether a build could do without the hub, and so should not wait long for it."""
        index = self._downloaded("model.safetensors.index.json")
        shards = set(read_json(index).get("weight_map", {}).values()) if index else {"model.safetensors"}
        return all(map(self._downloaded, shards))

    def _downloaded(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.commit or self._revision)
        return Path(found) if isinstance(found, str) else None

    def _ask(self, call: Callable[[], Result]) -> Result:
        return ask_hub(self.name, self._revision, call)
