"""The public Triton model: admission, responses and metrics."""
