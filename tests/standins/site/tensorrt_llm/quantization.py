from enum import Enum

from .contract import CONTRACT

QuantAlgo = Enum(
    "QuantAlgo",
    {name: name for name in ["INT8", "W4A16_GPTQ", *(n for ns in CONTRACT["quant_algos"].values() for n in ns)]},
)
