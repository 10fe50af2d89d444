# One GPU with 40 GiB or more. Prompt lookup drafts, and only the model's text is served. We have not run it.
name: ministral-3-8b
backend: vllm
target:
  model: mistralai/Ministral-3-8B-Instruct-2512
speculation:
  prompt_lookup: true
limits:
  max_seq_len: 8192
  max_batch_size: 16
