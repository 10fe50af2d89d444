# One H100. The MTP head is part of the checkpoint, and only the model's text is served. We have not run it.
name: qwen3.5-27b
backend: vllm
target:
  model: Qwen/Qwen3.5-27B
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 16
