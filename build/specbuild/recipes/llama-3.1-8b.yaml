# One GPU with 40 GiB or more. Both models are gated: accept their licences and set HF_TOKEN.
name: llama-3.1-8b
backend: tensorrt
target:
  model: meta-llama/Llama-3.1-8B-Instruct
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
speculation:
  max_draft_tokens: 6
limits:
  max_seq_len: 8192
  max_batch_size: 8
