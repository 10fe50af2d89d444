# One GPU with 40 GiB or more. The experts are published in MXFP4. We have not run it.
name: gpt-oss-20b
backend: vllm
target:
  model: openai/gpt-oss-20b
draft:
  model: RedHatAI/gpt-oss-20b-speculator.eagle3
limits:
  max_seq_len: 8192
  max_batch_size: 16
