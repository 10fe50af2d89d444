# Runs on any Linux machine with 6 GiB of memory.
name: smollm2
backend: cpu
target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  quantization: int8  # Without this line, it is slower and gives the checkpoint's own answers.
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
