"""The `tensorrt` backend's engines, made by TensorRT-LLM's own converter and `trtllm-build`."""
