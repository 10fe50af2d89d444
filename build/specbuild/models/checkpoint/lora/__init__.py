"""LoRA adapters as PEFT saves them, read and merged without PEFT or PyTorch."""
