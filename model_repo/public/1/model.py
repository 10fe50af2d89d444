"""The model that clients call. Its logic is the copy of specserve's runtime beside this file."""

from pathlib import Path
from typing import Any

import triton_python_backend_utils
from _specserve_runtime.service import PublicModel


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # Left relative if it is: this Python cannot encode a working directory that is not ASCII.
        root = Path(args["model_repository"]).parent
        self._model = PublicModel(triton_python_backend_utils, root)

    async def execute(self, requests: list[Any]) -> None:
        await self._model.execute(requests)
