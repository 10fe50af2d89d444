"""Trained draft heads: telling one from a draft model, reading its config, and checking it against its target."""

from .plan import HeadPlan, check_fetched_head, check_head, check_head_folder, plan_head, plan_mtp, with_draft_length
from .recognition import open_head, refuse_head_as_target

__all__ = [
    "HeadPlan",
    "check_fetched_head",
    "check_head",
    "check_head_folder",
    "open_head",
    "plan_head",
    "plan_mtp",
    "refuse_head_as_target",
    "with_draft_length",
]
