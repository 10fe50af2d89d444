"""Shorter drafts under load. Drafts are nearly free only while a step is bound by reading the weights."""


def draft_schedule(length: int, max_batch_size: int, verified_tokens: int | None) -> dict[int, int]:
    """The draft length for up to so many requests, halved whenever a step would verify more than `verified_tokens`.

    Past the last key nothing is drafted. It is empty if even a full batch can have full drafts.
    """
    if not verified_tokens or max_batch_size * (length + 1) <= verified_tokens:
        return {}
    schedule: dict[int, int] = {}
    while length:
        # Upstream captures a CUDA graph for each key, so none may be larger than a batch.
        schedule.setdefault(min(max(verified_tokens // (length + 1), 1), max_batch_size), length)
        length //= 2
    return schedule
