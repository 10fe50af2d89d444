# Two H100s. The MTP head is part of the checkpoint, and only the model's text is served. We have not run it.
name: qwen3.5-35b-a3b
backend: vllm
target:
  model: Qwen/Qwen3.5-35B-A3B
  tensor_parallel: 2
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 32
