# One GPU of any size. LFM2 has no head, and vLLM cannot draft with a recurrent model, so prompt lookup drafts.
# We have not run it.
name: lfm2-1.2b
backend: vllm
target:
  model: LiquidAI/LFM2-1.2B
speculation:
  prompt_lookup: true
limits:
  max_seq_len: 8192
  max_batch_size: 16
