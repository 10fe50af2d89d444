"""The `torch` backend, which loads a checkpoint as it is with transformers."""
