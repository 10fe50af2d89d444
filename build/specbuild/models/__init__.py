"""Checkpoints, and what can be learned without their weights: the architecture, the size and the faults."""
