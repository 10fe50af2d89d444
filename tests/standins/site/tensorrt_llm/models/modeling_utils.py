import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from ..contract import CONTRACT, check_keywords, crash_if_asked, record
from ..quantization import QuantAlgo
from .families import read_config

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}


def _read(file, scaled):
    """Unless it is told that they are FP8, the loader casts such weights and never looks at their scales."""
    stored = {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in deserialize(file.read_bytes())
    }
    tensors = {}
    for name, tensor in stored.items():
        if tensor.dtype == ml_dtypes.float8_e4m3fn:
            tensor = tensor.astype(np.float32) * (stored[f"{name}_scale"] if scaled else 1)
        if not name.endswith("_scale") and not name.startswith(("vision_tower.", "multi_modal_projector.")):
            tensors[name.removeprefix("language_model.")] = tensor
    return tensors


class QuantConfig:
    def __init__(self, **keywords):
        check_keywords("models.modeling_utils.QuantConfig", keywords)
        self.names, self.keywords = {}, keywords
        for key in ("quant_algo", "kv_cache_quant_algo"):
            assert keywords.get(key) is None or isinstance(keywords[key], QuantAlgo)
            self.names[key] = keywords.get(key) and keywords[key].name

    @property
    def needs_calibration(self):
        return self.names["quant_algo"] in CONTRACT["quant_algos"]["modelopt"] or self.names["kv_cache_quant_algo"]


class PretrainedModel:
    def __init__(self, folder, dtype, mapping, quant_config, logits_dtype):
        assert type(folder) is str, "the loaders do string operations on the path"
        assert not any(word in folder.lower() for word in ("vila", "llava", "exaone", "mpt"))
        assert dtype in ("auto", "float16", "bfloat16", "float32")
        crash_if_asked("convert")
        source = json.loads(Path(folder, "config.json").read_text())
        source.pop("rope_parameters", None)  # transformers 4 does not read it
        self.rank, self.tensors = mapping.rank, {}
        for file in Path(folder).glob("*.safetensors"):  # all of them, whatever the index says
            self.tensors |= _read(file, scaled=quant_config.names["quant_algo"] == "FP8")
        heads = source["num_attention_heads"]
        assert heads % mapping.tp_size == 0
        self.config = {
            "architecture": source["architectures"][0],
            "dtype": dtype,
            "logits_dtype": logits_dtype,
            **{key: source[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")},
            "num_key_value_heads": source.get("num_key_value_heads") or heads,
            "mapping": {key: getattr(mapping, key) for key in ("world_size", "tp_size", "pp_size", "moe_ep_size")},
            "quantization": quant_config.names,
            **read_config(source),
        }

    @classmethod
    def from_hugging_face(cls, hf_model_or_dir, dtype="auto", mapping=None, quant_config=None, **keywords):
        packing = None
        if quant_config.names["quant_algo"] == "W4A16_GPTQ":
            assert quant_config.keywords["has_zero_point"], "the loader always writes zero points"
            packing = ["awq" if keywords.pop("use_autoawq", None) else "gptq", quant_config.keywords["group_size"]]
        assert keywords == {"trust_remote_code": False}, "the default is to trust"
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        record("convert", route="from_hugging_face", rank=mapping.rank, gpus=gpus, packing=packing)
        return cls(hf_model_or_dir, dtype, mapping, quant_config, "float32")

    @classmethod
    def quantize(cls, hf_model_dir, output_dir, dtype="auto", mapping=None, quant_config=None, **keywords):
        check_keywords("models.modeling_utils.PretrainedModel.quantize", keywords)
        assert quant_config.needs_calibration
        assert mapping.moe_ep_size == 1, "quantization for expert parallelism is not supported"
        dataset = keywords["calib_dataset"]  # the default is a download
        assert type(dataset) is str
        texts = [json.loads(line)["text"] for line in Path(dataset, "train.jsonl").read_text().splitlines()]
        for name in ("config.json", "tokenizer_config.json"):
            assert "auto_map" not in Path(hf_model_dir, name).read_text(), "this route runs remote code"
        assert Path(hf_model_dir, "tokenizer.json").is_file()
        record("convert", route="quantize", texts=texts[: keywords["calib_batches"]])
        model = cls(hf_model_dir, dtype, mapping, quant_config, "float16")
        if "AWQ" in quant_config.names["quant_algo"]:
            model.config["vocab_size"] = -(-model.config["vocab_size"] // 64) * 64
        for rank in range(mapping.world_size):
            model.rank = rank
            model.save_checkpoint(output_dir, rank == 0)

    def save_checkpoint(self, output_dir, save_config=True):
        save_file(self.tensors, Path(output_dir, f"rank{self.rank}.safetensors"))  # it makes no folder
        if save_config:
            Path(output_dir, "config.json").write_text(json.dumps(self.config))
