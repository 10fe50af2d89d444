"""What a build writes: the cache, the output folder, and the Triton models that go into it."""
