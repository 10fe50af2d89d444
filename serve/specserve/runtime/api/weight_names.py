"""The names of tensors in a checkpoint that was saved from inside a trainer's wrappers."""

import re

# DistributedDataParallel, torch.compile, FSDP and activation checkpointing each add one part to a tensor's name.
WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.|_fsdp_wrapped_module\.)+|_orig_mod\.|_(?:fsdp|checkpoint)_wrapped_module\."
)


def unwrapped(name: str) -> str:
    return WRAPPERS.sub("", name)
