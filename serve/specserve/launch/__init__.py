"""Starting Triton on a model repository, watching it, and stopping it."""
