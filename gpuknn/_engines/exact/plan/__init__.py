"""Pure functions from a search and a card to a choice of kernels, tiles and workspace."""

from .search import ScreenPlan, SelectPlan, even_batch, plan_select, plan_structure, select_threads
