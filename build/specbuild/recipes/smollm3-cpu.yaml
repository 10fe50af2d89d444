# It needs 8 GiB of memory to build. SmolLM3 has no small sibling, so its draft has another tokenizer.
name: smollm3
backend: cpu
target:
  model: HuggingFaceTB/SmolLM3-3B
  quantization: int8
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
