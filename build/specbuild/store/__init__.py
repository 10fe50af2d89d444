"""Where builds are kept: the cache, the output folder and object stores."""
