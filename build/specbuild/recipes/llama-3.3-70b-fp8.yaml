# Two H100s. Calibration loads the unquantized model (132 GiB) over all the GPUs that it can see.
# Both models are gated: accept their licences and set HF_TOKEN.
name: llama-3.3-70b
backend: tensorrt
target:
  model: meta-llama/Llama-3.3-70B-Instruct
  quantization: fp8
  kv_cache_quantization: fp8
  # Only a few samples, so that this builds as it is. Replace them with a few hundred of your own texts.
  calibration: calibration.txt
  tensor_parallel: 2
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
  gpus: [1]  # With a third GPU, write [2], so that the gain lasts when requests run together.
speculation:
  max_draft_tokens: 10
limits:
  max_seq_len: 8192
  max_batch_size: 16
