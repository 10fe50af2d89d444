"""From an unquantized engine to a quantized one: calibrate, round, and measure the result."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from specserve.cli.progress import track
from specserve.runtime.backends.cpu.shape import Shape
from specserve.runtime.backends.cpu.stored import SPEC_FILE, Tensors, read_engine, write_engine_files
from specserve.runtime.engine.resources import thread_count

from ...store.cache import read_json
from .calibration import Observations, fidelity_to, is_rounded, observe, reference_answers, runner_for
from .conversion import Named
from .quantize import quantize
from .texts import Texts

_LAYERS_PER_THREAD = 4  # A thread needs about the memory of so many layers, so all of them need no more than the model.


def write_quantized(source: Path, quantization: str, texts: Texts, kernels: Path, folder: Path, label: str) -> None:
    """`source` is a scratch folder with the unquantized engine. Only one of the two engines is in memory at a time."""
    observations, runner = Observations(source), runner_for(source, kernels, texts)
    answers = reference_answers(runner, texts, label)
    observe(runner, texts, observations, label)
    del runner
    shape, tensors = read_engine(source)
    write_engine_files(folder, shape.spec(quantization), _tensors(shape, tensors, observations, quantization, label))
    fidelity = fidelity_to(answers, runner_for(folder, kernels, texts))
    described = read_json(folder / SPEC_FILE) | {"fidelity": asdict(fidelity)}
    (folder / SPEC_FILE).write_text(json.dumps(described), encoding="utf-8")


def _tensors(shape: Shape, tensors: Tensors, observations: Observations, quantization: str, label: str) -> Named:
    matrices = list(filter(is_rounded, shape.matrix_names))
    yield from ((name, read()) for name, read in tensors.items() if name not in matrices)

    def quantized(name: str) -> dict[str, NDArray[Any]]:
        weights = np.array(tensors[name](), np.float32)
        # The LM head's error goes straight into the logits, and the side inputs are small, so those keep eight bits.
        int4 = quantization == "int4" and name != "head" and "side" not in name
        return quantize(weights, observations.read(name, len(weights)), int4)

    # Most of the work is in numpy's small operations, so each thread takes a matrix, and BLAS gets none of its own.
    # That also makes the result the same for any number of threads.
    pool = ThreadPoolExecutor(min(thread_count(), max(2, len(shape.layers) // _LAYERS_PER_THREAD)))
    with threadpool_limits(1, "blas"):
        try:
            results = pool.map(quantized, matrices)
            for name in track(matrices, f"Quantizing the {label}"):
                yield from ((name + ending, tensor) for ending, tensor in next(results).items())
        finally:
            pool.shutdown(cancel_futures=True)
