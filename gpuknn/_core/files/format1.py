"""Opens format 1, in which a model was its ``__dict__``, and a pickle named private modules."""

from __future__ import annotations

import sys
from types import ModuleType

_MOVED = {
    "gpuknn._backends.plan.nearest": ("gpuknn.planning", ["NearestPlan"]),
    "gpuknn._backends.plan.target": ("gpuknn.planning", ["Card", "override"]),
    "gpuknn._backends.plan.tiles": ("gpuknn.planning", ["TilePlan"]),
    "gpuknn._config": ("gpuknn", ["config_context", "get_config", "set_config"]),
    "gpuknn._parameters": ("gpuknn._core.base.parameters", ["InvalidParameterError"]),
    "gpuknn._persistence": ("gpuknn", ["load"]),
}
"""For each module that a pickle may name and that is gone, where its names are now."""


def answer_to_old_names() -> None:
    """Let pickle find what has moved. It imports each module's parents first, and so gpuknn."""
    for old, (new, names) in _MOVED.items():
        package = old
        while package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            package = package.rpartition(".")[0]
        vars(sys.modules[old]).update({name: getattr(sys.modules[new], name) for name in names})
