"""Where a checkpoint's files come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from specserve.progress import say

from ..cache import Cache
from ..errors import BuildError, RecipeError


class Source(Protocol):
    name: str
    commit: str | None
    files: set[str]

    def fetch(self, file: str) -> Path: ...

    def digest(self, file: str) -> str:
        """Something that changes when the file's content does, found without downloading it."""


class FolderSource:
    commit: str | None = None

    def __init__(self, folder: Path, cache: Cache) -> None:
        self.name = str(folder)
        self.files = {path.name for path in folder.iterdir() if path.is_file()}
        self._folder = folder
        self._cache = cache

    def fetch(self, file: str) -> Path:
        return self._folder / file

    def digest(self, file: str) -> str:
        return self._cache.digest(self._folder / file)


class HubSource:
    """Every file comes from one commit. huggingface_hub finds the token, in HF_TOKEN or a saved login."""

    def __init__(self, repo_id: str, revision: str | None, cache: Cache) -> None:
        self.name = repo_id
        self.commit: str | None = None
        self._revision = revision
        self._cache = cache
        try:
            with self._explained():
                info = hub.model_info(repo_id, revision=revision, timeout=30)
                self.commit, self.files = info.sha, {file.rfilename for file in info.siblings or ()}
                if "config.json" in self.files:  # asked for by name, so that the name resolves offline
                    hub.hf_hub_download(repo_id, "config.json", revision=revision)
        except BuildError:
            config = self._downloaded("config.json")
            if config is None:
                raise
            self.commit, self.files = config.parent.name, {path.name for path in config.parent.iterdir()}
            say(f"The hub cannot be reached; using the files of {repo_id} that were downloaded before.")

    def fetch(self, file: str) -> Path:
        with self._explained():
            return Path(hub.hf_hub_download(self.name, file, revision=self.commit))

    def digest(self, file: str) -> str:
        # A large file's ETag is its SHA-256, and names its blob in the hub's cache.
        if path := self._downloaded(file):
            return path.readlink().name if path.is_symlink() else self._cache.digest(path)
        with self._explained():
            etag = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.commit)).etag
        return etag or f"{self.commit}/{file}"

    def _downloaded(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.commit or self._revision)
        return Path(found) if isinstance(found, str) else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        token = "set HF_TOKEN to a token that may read it"
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise RecipeError(f"{self.name} is gated. Accept its licence on the hub, and {token}.") from error
        except hub_errors.RevisionNotFoundError as error:
            raise RecipeError(
                f"{self.name} has no revision {self._revision!r}. Name one of its branches, tags or commits."
            ) from error
        except hub_errors.HFValidationError as error:
            raise RecipeError(f"{self.name!r} is neither a folder nor a hub id: {error}") from error
        except Exception as error:  # connection errors differ with the hub client's HTTP library
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
                at = f" at revision {self._revision!r}" if self._revision else ""
                raise RecipeError(
                    f"{self.name}{at} is not on the hub, and is not a folder beside the recipe. "
                    f"Check the spelling; if the model is private, {token}."
                ) from error
            raise BuildError(
                f"Cannot download {self.name}: {error}\nCheck the connection, or name a local folder."
            ) from error
