"""A stand-in for `trtllm-build`, silent changes and all. engines.py opens its "engines"."""

import argparse
import json
import os
import tempfile
import time
import zipfile
from importlib.metadata import version
from pathlib import Path

from tensorrt_llm.contract import CONTRACT, crash_if_asked, fault, record

from specbuild.backends.cpu.conversion import Weights, write_engine
from specbuild.backends.cpu.families import read_family
from specbuild.models.architecture import read_architecture


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag, rule in CONTRACT["trtllm_build_flags"].items():
        if not rule["takes_value"]:
            parser.add_argument(flag, action="store_true")
        elif not rule.get("deprecated"):
            kind = int if rule["type"] == "int" else str
            parser.add_argument(flag, type=kind, choices=rule["choices"], default=rule["default"])
    return parser.parse_args()


def build_config(options, quantization):
    assert not (options.gather_context_logits and options.max_draft_len)
    length, batch, drafts = options.max_seq_len, options.max_batch_size, options.max_draft_len
    tokens = max(min(options.max_num_tokens, length * batch), options.tokens_per_block)
    external = options.speculative_decoding_mode == "draft_tokens_external"
    if external:
        length, tokens = length + drafts, max(tokens, batch * (drafts + 1))
    cache = quantization["kv_cache_quant_algo"]
    undone = cache == "INT8" or (cache == "FP8" and quantization["quant_algo"] not in ("FP8", "W4A8_AWQ", "NVFP4"))
    paged = options.use_paged_context_fmha == "enable" and not undone and fault("build") != "undo"
    return {
        "max_input_len": min(options.max_input_len, options.max_seq_len),
        "max_seq_len": length,
        "max_batch_size": batch,
        "max_num_tokens": tokens,
        "max_draft_len": drafts,
        "gather_context_logits": options.gather_context_logits,
        "kv_cache_type": options.kv_cache_type or "paged",
        "speculative_decoding_mode": 2 if external else 1,
        "plugin_config": {"use_paged_context_fmha": paged, "tokens_per_block": options.tokens_per_block},
    }


def main():
    options = parse()
    warm = bool(options.input_timing_cache) and Path(options.input_timing_cache).exists()
    record("build", options=vars(options), warm_timing_cache=warm, pid=os.getpid())
    crash_if_asked("build")
    source, out = Path(options.checkpoint_dir), Path(options.output_dir)
    model = json.loads((source / "config.json").read_text())
    model["logits_dtype"] = options.logits_dtype or model["logits_dtype"]
    config = {"version": version("tensorrt_llm"), "pretrained_config": model}
    out.mkdir(exist_ok=True)
    (out / "config.json").write_text(
        json.dumps(config | {"build_config": build_config(options, model["quantization"])})
    )
    if fault("build") == "hang":
        time.sleep(120)
    Path(options.output_timing_cache).write_text("timings")
    for rank in range(model["mapping"]["world_size"]):
        weights = Weights([source / f"rank{rank}.safetensors"], "checkpoint")
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(out / f"rank{rank}.engine", "w") as engine:
            shape = read_architecture(model["standin_source"], "checkpoint")
            if shape.family not in ("llama", "mistral", "qwen2", "qwen3") or shape.rope["rope_type"] == "yarn":
                engine.write(source / f"rank{rank}.safetensors", "model.safetensors")
                continue
            write_engine(read_family(model["standin_source"], "checkpoint"), weights, Path(folder), "Building")
            for file in Path(folder).iterdir():
                engine.write(file, file.name)


main()
