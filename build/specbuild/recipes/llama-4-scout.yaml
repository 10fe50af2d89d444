# Four H100s. The checkpoint is gated, so set HF_TOKEN. Prompt lookup drafts, and only the text is served.
# We have not run it.
name: llama-4-scout
backend: vllm
target:
  model: meta-llama/Llama-4-Scout-17B-16E-Instruct
  tensor_parallel: 4
speculation:
  prompt_lookup: true
limits:
  max_seq_len: 8192
  max_batch_size: 16
