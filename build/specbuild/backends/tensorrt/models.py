"""The `tensorrtllm` Triton model around an engine."""

from dataclasses import asdict, replace

from specserve.launch.preflight import LOGITS_TYPES
from specserve.machine.gpu_catalog import gpu_named
from specserve.runtime.api.manifest import EngineEntry, TensorRtEngine
from specserve.runtime.backends.tensorrt import TensorRtSettings

from ...store.cache import Entry
from ...store.output import Staging
from ...store.templates import read_config, write_config
from .built import BuiltEngine
from .settings import EngineSettings, footprint


def install_engine(
    engine: EngineSettings, files: Entry, kv_tokens: int, staging: Staging, kv_share: float | None
) -> EngineEntry:
    built, role = BuiltEngine.read(files.path), engine.model.role
    config = read_config("engine")
    config.name = f"{engine.plan.recipe.model_name}_{role}"
    config.max_batch_size = engine.max_batch_size
    for tensor in config.input:
        if tensor.name == "draft_logits":
            tensor.data_type = LOGITS_TYPES[built.facts["logits_dtype"]]
    path = f"{config.name}/1"
    parameters = {
        "gpt_model_path": path,
        "gpu_device_ids": ",".join(map(str, engine.gpus)),
        "max_tokens_in_paged_kv_cache": min(kv_tokens, 2**31 - 1),
    }
    if windows := engine.attention_windows:
        parameters["max_attention_window_size"] = ",".join(map(str, windows))
    if kv_share is not None:
        parameters["kv_cache_free_gpu_mem_fraction"] = f"{kv_share:.6g}"
    for key, value in parameters.items():
        config.parameters[key].string_value = str(value)
    write_config(config, staging.root)
    staging.add(files, path)
    named = gpu_named(engine.plan.recipe.gpu or "")
    details = TensorRtEngine(
        triton_model=config.name,
        version=built.version,
        gpu_name=built.gpu_name or (named.name if named else None),
        gpus=engine.gpus,
        padded_vocab_size=built.padded_vocab_size,
        logits_dtype=built.facts["logits_dtype"],
        bytes_per_gpu=int(footprint(engine).weights),
    )
    settings = TensorRtSettings(takes_bias=built.facts["vocab_size"] == built.padded_vocab_size)
    return replace(engine.model.manifest_entry(path), tensorrt=details, settings=asdict(settings))
