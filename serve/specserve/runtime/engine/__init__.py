"""The engine that runs in this process: a scheduler, KV cache slots and a sampler, over any backend's runner."""
