"""The engine that runs in this process, over any model that can do a batched forward pass."""
