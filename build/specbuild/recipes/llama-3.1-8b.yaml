# One GPU with 40 GiB or more. Both models are gated: accept their licences and set HF_TOKEN.
# By estimate, a target this small gains only 1.1x to 1.3x on an H100. Try llama-3.1-8b-eagle3.yaml instead.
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
