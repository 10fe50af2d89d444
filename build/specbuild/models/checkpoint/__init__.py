"""Hugging Face checkpoints, from the hub or from a folder. Weights are fetched only when asked for."""

from .model import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
