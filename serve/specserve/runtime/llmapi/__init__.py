"""The `llmapi` backend: TensorRT-LLM's own PyTorch runtime does the speculating."""
