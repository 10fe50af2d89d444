"""Notices a repository that is replaced while it is being loaded, which could mix the files of two models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .integrity import file_stamp
from .runtime.api.manifest import FILE_NAME, RepositoryError


class Unchanged:
    """Create it before the first read. It watches the manifest, which a build or a pull removes first."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._first = self._identity()

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Check at the end of the block. If the block failed, a replaced repository is the better explanation."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self._identity() != self._first:
            raise RepositoryError(f"{self._root} was replaced while it was being loaded. Start again.")

    def _identity(self) -> tuple[int, int, int] | None:
        try:
            return file_stamp((self._root / FILE_NAME).stat())
        except OSError:
            return None
