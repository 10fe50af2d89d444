"""The import paths of release 0.1, for modules that have since moved."""

from specserve._moved import keep_old_paths, moved_into

_TENSORRT = "adoption built checks child conversion converter footprint models settings toolchain"

keep_old_paths(
    "specbuild",
    moved={
        **moved_into("", "models", "architecture checkpoint memory pair plan rope sizes"),
        **moved_into("", "store", "cache inventory output templates"),
        **moved_into("", "backends", "cpu support tensorrt"),
        **moved_into("checkpoint", "models.checkpoint", "model sources tokenizer"),
        **moved_into("cpu", "backends.cpu", "quantize spec weights"),
        **moved_into("tensorrt", "backends.tensorrt", _TENSORRT),
        "backend": "backends.builder",
        "cpu.backend": "backends.cpu.builder",
        "cpu.graph": "backends.cpu.conversion",
        "direct": "backends",
        "direct.base": "backends.unconverted",
        "direct.llmapi": "backends.llmapi.builder",
        "direct.support": "models.fitness",
        "direct.torch": "backends.torch.builder",
        "kubernetes": "deploy.kubernetes",
        "tensorrt.backend": "backends.tensorrt.builder",
        "tensorrt.flags": "recipe.build_flags",
        "tensorrt.quantization": "recipe.quantization",
    },
    renamed={
        **{f"{kind}Backend": f"{kind}Builder" for kind in ("", "Cpu", "LlmApi", "TensorRt", "Torch")},
        "DirectBackend": "UnconvertedBuilder",
        "backend_for": "builder_for",
    },
)
