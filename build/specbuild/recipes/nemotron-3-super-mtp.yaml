# Eight H100s. The MTP head is part of the checkpoint. We have not run it.
name: nemotron-3-super
backend: vllm
target:
  model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
  tensor_parallel: 8
  trust_remote_code: true  # Its config.json names Python files in its repository.
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 32
