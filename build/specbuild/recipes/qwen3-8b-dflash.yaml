# One GPU with 40 GiB or more. The head drafts up to 15 tokens in one pass. We have not run it.
name: qwen3-8b
backend: torch
target:
  model: Qwen/Qwen3-8B
draft:
  model: z-lab/Qwen3-8B-DFlash-b16
limits:
  max_seq_len: 8192
  max_batch_size: 8
