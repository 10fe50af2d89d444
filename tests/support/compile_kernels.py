"""Compiles the GPU kernels for GPUs that are not here, and prints the shared memory that each needs as JSON lines.

TRITON_INTERPRET=0 PYTHONPATH=tests python -m support.compile_kernels 80 86 [all]

The runner itself launches them, on models of real widths whose tensors take no memory. So the kernels get the very
arguments and tiles that they would get on a GPU.
"""

import json
import sys

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from specserve.runtime.backends.torch.device import Device
from specserve.runtime.backends.torch.fast.runner import FastRunner

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
QWEN3 = LLAMA_8B | {"model_type": "qwen3", "attention_bias": True}
# Between them they have every tile, int8, biases and the norms of heads. Each is (config, int8, rows).
MODELS = [(LLAMA_8B, False, (16, 32, 64, 1024)), (QWEN3, True, (16,))]


class AbsentDriver:
    def __init__(self, sm):
        self.sm = sm

    def get_current_target(self):
        return GPUTarget("cuda", self.sm, 32)

    def get_current_device(self):
        return self.sm  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return 0


class EmptyDevice(Device):
    def mirror(self, *arguments, **shapes):
        return Device(torch.device("cpu")).mirror(*arguments, **shapes)


def runner_for(config, int8):
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config, num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, config["dtype"]))
    return FastRunner(model, EmptyDevice(torch.device("meta")), 4096, 36, 8192, int8, taps=[0, 1] * int8)


def main(sms, everything):
    """Products are compiled for each tile and for each ending, or with `everything` for each pair, and in float16."""
    models = MODELS + [(config | {"dtype": "float16"}, *rest) for config, *rest in MODELS if everything]
    launch, seen = triton.JITFunction.run, set()

    def only_compile(kernel, *arguments, grid, warmup, **options):
        if kernel.__name__ == "_multiply" and not everything:
            *tensors, _, _, rows, outputs, inputs, gated, adds = arguments
            traits = {(sm, rows, outputs, inputs, tensors[2].dtype), (sm, gated, adds, tensors[-1].dtype)}
            if traits <= seen:
                return
            seen.update(traits)
        compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            found = {"sm": sm, "kernel": kernel.__name__, "shared": compiled.metadata.shared}
            print(json.dumps(found | {"bytes": len(compiled.asm["cubin"])}), flush=True)

    triton.JITFunction.run = only_compile
    runners = [(runner_for(config, int8), rows) for config, int8, rows in models]
    for sm in sms:
        triton.runtime.driver.set_active(AbsentDriver(sm))
        for runner, rows in runners:
            for count in runner.buckets if everything else rows:
                runner.steps[runner.buckets.index(count)]()


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:] if word != "all"], everything="all" in sys.argv)
