"""The build for the vllm backend."""
