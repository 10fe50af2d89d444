"""Recipes that between them use every key, every backend and every spelling that the release read."""

import shutil
from pathlib import Path

import specbuild
from specbuild.recipe import load_recipe
from support.commands import cli

BACKENDS = ("cpu", "tensorrt", "llmapi", "torch")
_PAIR = "target:\n  model: ../models/target\ndraft:\n  model: ../models/draft\n"
_WRITTEN = {
    **{name: f"name: tiny\nbackend: {name}\n{_PAIR}limits:\n  max_seq_len: 128\n" for name in BACKENDS},
    "shortest": "backend: cpu\ntarget: {model: org/Some_Model}\n",
    "every-key-tensorrt": """\
version: 1
name: every.key-1
backend: tensorrt
gpu: H100
gpu_memory_gib: 70.5
target:
  model: org/large
  revision: main
  quantization: fp8
  dtype: bfloat16
  tensor_parallel: 2
  gpus: [2, 3]
  kv_cache_quantization: fp8
  calibration: calibration.txt
  build_flags: [--gemm_plugin fp8, --fast_build]
  trust_remote_code: true
draft:
  model: org/small
  revision: v1.0
  quantization: none
  dtype: float16
  gpus: [2]
  max_seq_len: 1024
speculation:
  max_draft_tokens: 5
  prompt_lookup: false
limits:
  max_seq_len: 2048
  max_batch_size: 24
  max_queue: 7
  max_num_tokens: 4096
  engine_timeout: 33.5
""",
    "every-key-torch": """\
backend: torch
target: {model: org/large, dtype: bfloat16, device: cuda, gpus: [1], compile: true, trust_remote_code: true}
draft: {model: org/small, dtype: float32, device: cpu, quantization: none}
""",
    "loose-spellings": """\
backend: llmapi
gpu: NVIDIA A100-SXM4-80GB
target:
\tmodel: org/large
\trevision: 1234567
\tquantization: FP8
\tgpus: 0,1
draft:
\tmodel: org/small
\tgpus: 1
speculation:
limits:
""",
}


def write_recipes(folder):
    """Returns the values that the release reads from each file."""
    shutil.copytree(Path(specbuild.__file__).parent / "recipes", folder)
    for name, text in _WRITTEN.items():
        (folder / f"{name}.yaml").write_text(text)
    for name in BACKENDS:
        models = ["--target", "models/target", "--draft", "models/draft"]
        cli("init", *models, "--backend", name, "--out", folder / f"init-{name}.yaml")
    cli("init", "--target", "org/large", "--gpu", "H100", "--out", folder / "init-without-draft.yaml")
    return {path.name: load_recipe(path).model_dump(mode="json") for path in sorted(folder.glob("*.yaml"))}
