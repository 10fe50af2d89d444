"""TensorRT-LLM engines, called through Triton's `tensorrtllm` backend."""
