"""The backends that load Hugging Face checkpoints as they are, and build no engines."""
