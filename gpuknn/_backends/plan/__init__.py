"""Pure functions from a problem and a card to a choice of kernels, tiles and workspace.

Nothing here touches a GPU, so plans can be printed and tested for any card.
"""

from .filtered import Filtered, plan_masks, plan_packs, plan_part
from .graph import BeamPlan, BeamSearch, GraphShape, plan_beam_search
from .lists import ListPlan, ListScan, ListShape, plan_lists
from .nearest import NearestCentre, NearestPlan, plan_nearest, plan_sums
from .pairwise import Pairwise, ProductPlan, plan_pairwise
from .radius import RadiusPlan, plan_radius, plan_sorts
from .search import (
    DirectPlan,
    ScreenPlan,
    Search,
    SearchPlan,
    TreePlan,
    plan_search,
    plan_structure,
)
from .stream import StreamPlan, plan_stream
from .target import Card, Overrides, current_overrides, override
from .tiles import TilePlan, plan_tiles

__all__ = [
    "BeamPlan",
    "BeamSearch",
    "Card",
    "DirectPlan",
    "Filtered",
    "GraphShape",
    "ListPlan",
    "ListScan",
    "ListShape",
    "NearestCentre",
    "NearestPlan",
    "Overrides",
    "Pairwise",
    "ProductPlan",
    "RadiusPlan",
    "ScreenPlan",
    "Search",
    "SearchPlan",
    "StreamPlan",
    "TilePlan",
    "TreePlan",
    "current_overrides",
    "override",
    "plan_beam_search",
    "plan_lists",
    "plan_masks",
    "plan_nearest",
    "plan_packs",
    "plan_pairwise",
    "plan_part",
    "plan_radius",
    "plan_search",
    "plan_sorts",
    "plan_stream",
    "plan_structure",
    "plan_sums",
    "plan_tiles",
]
