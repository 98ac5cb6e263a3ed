"""Opens format 1, in which a model was its ``__dict__``, and a pickle named private modules."""

from __future__ import annotations

import sys
from collections.abc import Container
from types import ModuleType
from typing import Any

from .schema import Instance, Record, Schema

_MOVED = {
    "gpuknn._backends.plan.nearest": ("gpuknn.planning", ["NearestPlan"]),
    "gpuknn._backends.plan.target": ("gpuknn.planning", ["Card", "override"]),
    "gpuknn._backends.plan.tiles": ("gpuknn.planning", ["TilePlan"]),
    "gpuknn._config": ("gpuknn", ["config_context", "get_config", "set_config"]),
    "gpuknn._parameters": ("gpuknn._core.base.parameters", ["InvalidParameterError"]),
    "gpuknn._persistence": ("gpuknn", ["load"]),
}
"""For each module that a pickle may name and that is gone, where its names are now."""

_FIELDS = {
    "_batch_size": "batch_size",
    "_counts": "counts",
    "_delegate": "delegate",
    "_fitted": "structure",
    "_fitted_metric": "fitted_metric",
    "_fitted_sparse": "fitted_sparse",
    "_held_out": "held_out",
    "_outputs_2d": "outputs_2d",
    "_random_state": "generator",
    "_rows_since_reassignment": "rows_since_reassignment",
    "_schedule": "schedule",
    "_sklearn_output_config": "output",
    "_targets": "targets",
}
"""The field that each private attribute became. A public one has kept its name."""

_RECALL_PARAMETERS = ("target_recall", "n_probes", "refine_ratio", "itopk_size", "search_width")

KINDS: Schema = {
    "record": Record(lambda name, state: state, {"name": Instance(str), "state": Instance(dict)})
}
"""The kind of JSON object that later formats lack."""


def answer_to_old_names() -> None:
    """Let pickle find what has moved. It imports each module's parents first, and so gpuknn."""
    for old, (new, names) in _MOVED.items():
        package = old
        while package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            package = package.rpartition(".")[0]
        vars(sys.modules[old]).update({name: getattr(sys.modules[new], name) for name in names})


def upgrade(
    old: dict[str, Any], parameters: dict[str, Any], schema: Container[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a ``__dict__`` into a state of format 2, still unchecked, and the other attributes."""
    state, others = {}, {}
    for key, value in old.items():
        if (name := key if key.endswith("_") else _FIELDS.get(key, "")) in schema:
            state[name] = value
        else:
            others[key] = value
    if "cluster_centers_" in schema:
        others.pop("_format", None)
    elif "delegate" in state:
        state["delegate"] = _contents(state["delegate"])
    elif "structure" in state:
        state["structure"] = _structure(_contents(state["structure"]))
    if "n_samples_fit_" in state:
        others.pop("_n_features_out", None)
    if "schedule" in state:
        _upgrade_calibration(state, others.pop("recall_"), parameters)
    return state, others


def _contents(record: Any) -> dict[str, Any]:
    """A pickle gives an instance with the old state for its ``__dict__``, as the classes that it
    names have no ``__setstate__``."""
    return dict(record if isinstance(record, dict) else vars(record))


def _structure(state: dict[str, Any]) -> dict[str, Any]:
    del state["format"]
    state["metric"] = dict(zip(("name", "p"), state["metric"], strict=True))
    if "rows" in state:
        state["vectors"] = state.pop("rows")
    elif "compression" in state:
        learnt = {name: state.pop(name) for name in ("space", "quantiser")}
        state["compression"] = state["compression"] | learnt
    elif "quantiser" in state:
        state["quantiser"] = state["quantiser"] | {"space": state.pop("space")}
    return state


def _upgrade_calibration(
    state: dict[str, Any], recall: float | None, parameters: dict[str, Any]
) -> None:
    """There were no margins. An index that has its vectors finds them at its first query."""
    structure = state["structure"]
    has_vectors = structure["vectors"] is not None
    values = tuple(parameters[name] for name in _RECALL_PARAMETERS if name in parameters)
    if state["schedule"] and not (has_vectors and values[1] == "auto"):
        state["tuned_for"] = values
    if recall is not None:
        state["recall"] = int(parameters["n_neighbors"]), recall
    untouched = {"n_trained": 0, "n_calibrated": 0, "excused": 0.0, "n_floor": 0}
    added = {"code_recall": 0.0 if has_vectors else recall or 0.0, "n_refused": 0}
    structure["history"] = structure.get("history", untouched) | added
