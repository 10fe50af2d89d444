# Four H100s. The head is part of the target's checkpoint, so the draft names no model. We have not run it.
name: glm-4.5-air
backend: llmapi
target:
  model: zai-org/GLM-4.5-Air
  tensor_parallel: 4
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 16
