"""The embedding table. It stays on disk, because it is large and a pass needs only a few of its rows."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Embeddings:
    def __init__(self, table: NDArray[Any], vocab_size: int, hidden_size: int) -> None:
        """Rows are read from the table's file. Through its mapping, each would keep its neighbours in memory too."""
        if not isinstance(table, np.memmap) or table.shape != (vocab_size, hidden_size):
            raise ValueError("the embeddings do not have the model's sizes")
        self._dtype, self._offset, self._row_bytes = table.dtype, table.offset, table.strides[0]
        self._vocab_size = vocab_size
        self._file = open(str(table.filename), "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The rows, end to end."""
        return np.frombuffer(b"".join(map(self._row, tokens)), self._dtype).astype(np.float32)

    def _row(self, token: int) -> bytes:
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"token {token} is outside the vocabulary")
        self._file.seek(self._offset + int(token) * self._row_bytes)
        return self._file.read(self._row_bytes)
