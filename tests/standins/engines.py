"""Opens a stand-in engine: a zipped cpu engine, or for the families that those lack, weights for transformers."""

import json
import runpy
import zipfile
from pathlib import Path

_FAMILIES = runpy.run_path(str(Path(__file__).parent / "site/tensorrt_llm/models/families.py"))


def open_engine(folder, unpacked, slots, windows=None):
    from specserve.runtime.api.manifest import EngineEntry
    from specserve.runtime.backends.loading import load_runner

    engine = json.loads((folder / "config.json").read_text())
    model, longest = engine["pretrained_config"], engine["build_config"]["max_seq_len"]
    assert longest - engine["build_config"]["max_draft_len"] <= model["max_position_embeddings"], "past the rope table"
    zipfile.ZipFile(folder / "rank0.engine").extractall(unpacked)
    settings = {"dtype": "float32", "device": "cpu", "gpus": None, "compile": False, "trust_remote_code": False}
    entry = EngineEntry("engine", None, ".", "none", model["vocab_size"], longest, settings=settings)
    if (unpacked / "engine.json").exists():
        return load_runner("cpu", unpacked, entry, slots)
    (unpacked / "config.json").write_text(json.dumps(_FAMILIES["as_transformers_config"](model, windows)))
    return load_runner("torch", unpacked, entry, slots)
