"""Rows that are added to a searchable structure or removed from it, and their ids and labels."""

from ..exact import Search, check_values
from .changes import Changes, Tail
from .exclusions import FIRST_DEPTH, Answer, Excluding, Exclusions
from .keys import Keys, Run
from .labels import NO_INTEGERS, NO_STRINGS, Labels, Tags
from .search import Effort, LiveSearch, Part, exact_is_cheaper
from .slots import MAX_DEAD, Slots
