"""The recipe's quantizations, in TensorRT-LLM's terms."""

from dataclasses import dataclass

AWQ_GROUP_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    algorithm: str | None  # a member of QuantAlgo
    bytes_per_weight: float  # scales included
    gpus: str  # the GPUs that can run it, in words
    sms: tuple[range, ...]
    calibrated: bool = False
    allows_fp8_kv_cache: bool = False
    gemm_plugin: str = "auto"

    def runs_on(self, sm: int) -> bool:
        return any(sm in span for span in self.sms)


_WEIGHT_ONLY = ("Ampere or newer, but not data-centre Blackwell", (range(80, 100), range(120, 1000)))

SCHEMES = {
    "none": Scheme(None, 2, "Ampere or newer", (range(80, 1000),)),
    "int8": Scheme("W8A16", 1.01, *_WEIGHT_ONLY),
    "int4": Scheme("W4A16", 0.51, *_WEIGHT_ONLY),
    # FP8 uses no GEMM plugin, because TensorRT's own matrix products are faster except at the smallest batches.
    "fp8": Scheme("FP8", 1, "Ada, Hopper or Blackwell", (range(89, 1000),), True, True, "disable"),
    "awq": Scheme("W4A16_AWQ", 0.53, "Ampere, Ada or Hopper", (range(80, 100),), True),
    "w4a8_awq": Scheme("W4A8_AWQ", 0.53, "Ada or Hopper", (range(89, 100),), True, True),
    "nvfp4": Scheme("NVFP4", 0.57, "Blackwell", (range(100, 1000),), True, True, "nvfp4"),
}
# AutoAWQ's and GPTQ's checkpoints differ only in their packing, and make the same kind of engine.
GROUPWISE = Scheme("W4A16_GPTQ", 0.54, *_WEIGHT_ONLY)
