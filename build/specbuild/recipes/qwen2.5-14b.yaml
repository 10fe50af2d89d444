# One GPU with 44 GiB or more. The two vocabularies differ in padding (152,064 and 151,936 rows), which is fine.
name: qwen2.5-14b
backend: tensorrt
target:
  model: Qwen/Qwen2.5-14B-Instruct
draft:
  model: Qwen/Qwen2.5-0.5B-Instruct
speculation:
  max_draft_tokens: 6
limits:
  max_seq_len: 4096
  max_batch_size: 6
