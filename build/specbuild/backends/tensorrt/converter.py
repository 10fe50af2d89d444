"""Converts a Hugging Face checkpoint to TensorRT-LLM's. It runs as a child process, whose exit frees the GPU."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")  # Both paths stay str, because the loaders do string operations on them.
    parser.add_argument("out")
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--expert-parallel", type=int, default=1)
    parser.add_argument("--quantization", help="a member of QuantAlgo")
    parser.add_argument("--kv-cache", help="a member of QuantAlgo")
    parser.add_argument("--packing", choices=["awq", "gptq"], help="of a checkpoint that AutoAWQ or GPTQ quantized")
    parser.add_argument("--group-size", type=int, default=128, help="of a checkpoint that is already quantized")
    parser.add_argument("--calibration", help="a folder with a train.jsonl")
    parser.add_argument("--samples", type=int)
    convert(parser.parse_args())


def convert(options: argparse.Namespace) -> None:
    from tensorrt_llm import AutoModelForCausalLM, Mapping
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization import QuantAlgo

    Path(options.out).mkdir(parents=True, exist_ok=True)
    model_class = AutoModelForCausalLM.get_trtllm_model_class(options.model, trust_remote_code=False)
    ranks = options.tensor_parallel
    experts = {"moe_ep_size": options.expert_parallel, "moe_tp_size": ranks // options.expert_parallel}
    # One call calibrates and writes every rank.
    for rank in range(1 if options.calibration else ranks):
        common = {
            "mapping": Mapping(world_size=ranks, rank=rank, tp_size=ranks, pp_size=1, **experts),
            "quant_config": QuantConfig(  # Some families fail if this is None.
                quant_algo=options.quantization and QuantAlgo[options.quantization],
                kv_cache_quant_algo=options.kv_cache and QuantAlgo[options.kv_cache],
                group_size=options.group_size,
                has_zero_point=bool(options.packing),
            ),
        }
        if options.calibration:
            # calib_batches counts samples, whatever its name says.
            calibration = {"calib_dataset": options.calibration, "calib_batches": options.samples}
            model_class.quantize(options.model, options.out, options.dtype, **common, **calibration)
        else:
            if options.packing == "awq":  # Passing the argument selects AWQ, even if its value is False.
                common["use_autoawq"] = True
            model = model_class.from_hugging_face(options.model, options.dtype, **common, trust_remote_code=False)
            model.save_checkpoint(options.out, save_config=rank == 0)
            del model  # before the next rank's is loaded


if __name__ == "__main__":
    main()
