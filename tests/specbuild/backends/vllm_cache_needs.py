"""Run with vLLM's Python: the bytes of cache without which it refuses to start, for each set of engine arguments.

The models are vLLM's own, on PyTorch's meta device, so they take no memory.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms.interface import Platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from vllm import EngineArgs, ModelRegistry

torch.cuda.Event = object  # DeepSeek V4's layers make some, which nothing here uses.


def needed_bytes(arguments, rendezvous):
    load_general_plugins()
    (name,) = json.loads(Path(arguments["model"], "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # This spares a new process.
    config = EngineArgs(skip_tokenizer_init=True, enforce_eager=True, **arguments).create_engine_config()
    # These are the layouts that it takes on a GPU.
    config.cache_config.kv_cache_layout = "BLHNC" if name.startswith("DeepseekV4") else "LBNHC"
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{rendezvous}/store", 0, "gloo")
        destroy_model_parallel()  # Only a model with experts makes a group for them.
        ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"):
            initialize_model(config)
        Platform.update_block_size_for_backend(config)
        groups = planning.get_global_kv_cache_groups(config, [get_kv_cache_layer_configs(config)])
    builder = planning.get_kv_cache_config_builder(config)
    return planning._max_memory_usage_bytes_from_groups(builder, config, groups)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({name: needed_bytes(each, folder) for name, each in json.load(sys.stdin).items()}))
