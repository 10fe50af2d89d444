"""The `torch` backend's forward pass: any causal LM of transformers, under the in-process engine."""
