"""The integer products against numpy's, from the stored format as `stored.py` describes it."""

import json

import numpy as np
import pytest

from specbuild.backends.cpu.quantize import block_size, rotation
from specserve.runtime.backends.cpu.library import load_library
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.backends.cpu.stored import read_engine, write_engine_files
from specserve.runtime.engine.runner import Segment
from support.checkpoints import write_checkpoint
from support.commands import build_repository

VOCAB = 264


def engine_with_head(tmp_path, width, embeddings, head):
    """Its one layer adds nothing, so its logits are the head's product with the normalized embeddings."""
    model = write_checkpoint(
        tmp_path / "model", hidden_size=width, num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1
    )
    folder = build_repository(tmp_path, model) / "tiny/1/target"
    tensors = {name: np.array(read()) for name, read in read_engine(folder)[1].items()}
    tensors |= {name: np.zeros_like(tensors[name]) for name in ("layers.0.output", "layers.0.down")}
    tensors |= {"embeddings": embeddings.astype(np.float32), "norm": np.ones(width, np.float32), **head}
    (changed := folder.with_name("changed")).mkdir()
    spec = json.loads((folder / "engine.json").read_text()) | {"version": 3, "norm_epsilon": 0}
    write_engine_files(changed, spec, tensors.items())
    return changed


def stored_int4(levels, steps):
    groups = (levels + 8).astype(np.uint8).reshape(len(steps), 32, -1)
    return {"head": (groups[:, :16] + 16 * groups[:, 16:]).reshape(-1, VOCAB), "head.steps": steps.astype(np.int8)}


@pytest.mark.parametrize("width", [80, 1024])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_every_instruction_set_and_layout_sums_exactly_even_at_the_largest_values(tmp_path, monkeypatch, kind, width):
    random, groups = np.random.default_rng(0), -(-width // 32)
    rounded = random.integers(-127, 128, (VOCAB, width))
    rounded[0], rounded[1], rounded[2, ::2], rounded[:, 0] = 127, -127, -127, 127
    if kind == "int8":
        weights = random.integers(-63, 64, (width, VOCAB))
        weights[:, 0], weights[:, 1], weights[:, 2] = 63, -63, 63 * np.sign(rounded[2])
        head = {"head": weights.astype(np.int8)}
    else:
        levels, steps = random.integers(-8, 8, (32 * groups, VOCAB)), random.integers(-15, 16, (groups, VOCAB))
        levels[:, :4], steps[:, :4] = [-8, -8, 7, 7], [15, -15, 15, -15]
        weights, head = (levels * steps.repeat(32, axis=0))[:width], stored_int4(levels, steps)
    scales, balance = (random.uniform(0.5, 2, size).astype(np.float32) for size in (VOCAB, width))
    size = block_size(width)
    embeddings = (rounded.reshape(-1, size) @ rotation(size).T).reshape(VOCAB, width) / balance
    folder = engine_with_head(tmp_path, width, embeddings, head | {"head.scales": scales, "head.balance": balance})
    expected = (rounded @ weights) * scales / np.sqrt(np.mean(embeddings**2, axis=1, keepdims=True))

    library = load_library(folder.with_name("kernels"))
    for one_stream in (0, 1):
        monkeypatch.setattr(library, "prefers_one_stream", lambda _, one_stream=one_stream: one_stream)
        engine = CpuRunner(folder, 128, 1)
        for engine.instruction_set in library.instruction_sets:
            for rows in (1, 3, 13, 100):  # With so many, an int4 panel is unpacked once for all its sweeps.
                (logits,) = engine.forward([Segment(0, 0, range(rows), rows)])
                np.testing.assert_allclose(logits, expected[:rows], rtol=2e-5, err_msg=engine.instruction_set)
