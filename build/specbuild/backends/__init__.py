"""The build side of each backend. Each has a folder of its own name, with a `builder` and a `support` module."""
