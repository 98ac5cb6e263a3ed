"""What every approximate index shares: how it keeps its recall."""

from .calibration import (
    MARGIN,
    MARGIN_UNIT,
    USUAL,
    Measure,
    Schedule,
    Setting,
    Tunable,
    affordable_queries,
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
