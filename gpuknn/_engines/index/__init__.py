"""What every approximate index shares: how it keeps its recall."""

from .calibration import (
    MARGIN,
    MARGIN_UNIT,
    USUAL,
    Schedule,
    Setting,
    Tunable,
    calibrate,
    highest_target,
    plan_queries,
    setting_at,
    tunable_margin,
)
from .escalation import GROWTH, Exact, Tier, escalating
from .exam import Answered, Exam, Questions, ask, others_for
from .margins import DECLINED, DOUBTFUL, SURE, Attempt, Margin
from .recall import Truth, find_truths, without_own
from .stand_ins import distinct_places, make_stand_ins
from .upkeep import History, falls_short

__all__ = [
    "DECLINED",
    "DOUBTFUL",
    "GROWTH",
    "MARGIN",
    "MARGIN_UNIT",
    "SURE",
    "USUAL",
    "Answered",
    "Attempt",
    "Exact",
    "Exam",
    "History",
    "Margin",
    "Questions",
    "Schedule",
    "Setting",
    "Tier",
    "Truth",
    "Tunable",
    "ask",
    "calibrate",
    "distinct_places",
    "escalating",
    "falls_short",
    "find_truths",
    "highest_target",
    "make_stand_ins",
    "others_for",
    "plan_queries",
    "setting_at",
    "tunable_margin",
    "without_own",
]
