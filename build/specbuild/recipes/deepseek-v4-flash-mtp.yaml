# Four H200s. The MTP head is part of the checkpoint. We have not run it.
# If `check` finds no chat template in the checkpoint, name one in chat.template.
name: deepseek-v4-flash
backend: vllm
target:
  model: deepseek-ai/DeepSeek-V4-Flash
  tensor_parallel: 4
  expert_parallel: 4
  kv_cache_quantization: fp8
draft:
  method: mtp
limits:
  max_seq_len: 8192
  max_batch_size: 32
