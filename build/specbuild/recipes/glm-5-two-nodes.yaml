# Two machines with eight H100s each. Run `specserve serve` on both, with --node-rank and --leader.
# The MTP head is part of the checkpoint. We have not run it.
name: glm-5
backend: vllm
target:
  model: zai-org/GLM-5-FP8
  tensor_parallel: 16
  nodes: 2
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 16
