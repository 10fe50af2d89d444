"""Trained draft heads: telling one from a draft model, reading its config, and checking it against its target."""

from .checks import check_fetched_head, check_head, check_head_folder
from .plan import HeadPlan, plan_head, plan_mtp, with_draft_length
from .recognition import HeadCheckpoint, open_head, refuse_head_as_target

__all__ = [
    "HeadCheckpoint",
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
