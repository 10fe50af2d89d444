# Two H100s. The assistant reads the target's KV cache, and only the model's text is served. We have not run it.
name: gemma-4-31b
backend: vllm
target:
  model: google/gemma-4-31B-it
  tensor_parallel: 2
draft:
  model: google/gemma-4-31B-it-assistant
limits:
  max_seq_len: 8192
  max_batch_size: 16
