"""Hugging Face checkpoints, from the hub or from a folder. Weights are fetched only when asked for."""

from .files import CheckpointFiles
from .model import Checkpoint, open_source

__all__ = ["Checkpoint", "CheckpointFiles", "open_source"]
