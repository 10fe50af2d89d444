"""A checkpoint and what can be known of it without its weights: its architecture, its size and its fit."""
