"""The `llmapi` backend, which hands a checkpoint as it is to TensorRT-LLM."""
