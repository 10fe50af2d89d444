# One GPU with 40 GiB or more. The target is gated: accept its licence and set HF_TOKEN.
# `backend: torch` runs this head too. We have not run it on either.
name: llama-3.1-8b
backend: llmapi
target:
  model: meta-llama/Llama-3.1-8B-Instruct
draft:
  model: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
limits:
  max_seq_len: 8192
  max_batch_size: 8
