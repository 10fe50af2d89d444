"""The model that clients call. Its logic is the copy of specserve's runtime beside this file."""

import faulthandler
import os
import sys
from pathlib import Path
from typing import Any

import triton_python_backend_utils

if sys.flags.isolated:  # Triton 2.51's Python ignores its environment
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = True
faulthandler.enable()  # otherwise a crash leaves no trace

from _specserve_runtime.triton.service import PublicModel  # noqa: E402


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # Left relative if it is: this Python cannot encode a working directory that is not ASCII.
        root = Path(args["model_repository"]).parent
        self._model = PublicModel(triton_python_backend_utils, root, args["model_instance_name"])

    async def execute(self, requests: list[Any]) -> None:
        await self._model.execute(requests)

    def finalize(self) -> None:
        self._model.close()
